"""The kinds: their fields, defaults and validation, and how manifests are read."""
