"""Runs Pod objects as supervised processes on this machine."""
