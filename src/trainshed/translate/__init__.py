"""Objects into the scheduler's events, and its effects and reasons into status and plain words. Pure."""
