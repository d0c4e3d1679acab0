"""The embedded server: a Kubernetes-style REST API over the store, the controllers and the node."""
