"""Objects in a real Kubernetes cluster. Nothing is imported here, so that the CLI can take the credentials alone."""
