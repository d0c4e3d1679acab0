"""The fields, defaults and rules of each kind. See `trainshed.api.model` for the notation."""
