"""Loops that move objects towards what their specs ask for. They do not know which cluster they have."""
