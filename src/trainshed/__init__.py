"""Trainshed shares GPUs between teams that train models."""
