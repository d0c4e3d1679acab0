"""The commands on Kubernetes: the embedded server's own views and checks, run here over what the cluster lists."""
