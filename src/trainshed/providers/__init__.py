"""Launches, lists and ends machines: a module for each cloud, behind `Supplier`."""

from trainshed.providers.interface import Instance, Owner, Power, ProviderError
from trainshed.providers.supplier import Supplier

__all__ = ["Instance", "Owner", "Power", "ProviderError", "Supplier"]
