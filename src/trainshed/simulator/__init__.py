"""Replays a trace of jobs through the real scheduler on a virtual clock, and measures what happened."""
