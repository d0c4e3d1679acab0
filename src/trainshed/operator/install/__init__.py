"""What to install on Kubernetes: the kinds, who may do what with them, and the operator itself."""

from trainshed.operator.install.access import access
from trainshed.operator.install.definitions import definitions
from trainshed.operator.install.deployment import DEFAULT_IMAGE, deployment, namespace
from trainshed.operator.install.owners import owners

__all__ = ["DEFAULT_IMAGE", "access", "definitions", "deployment", "namespace", "owners"]
