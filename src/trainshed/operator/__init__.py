"""Trainshed on Kubernetes."""
