"""The group of devices that a scope uses, and the variables that are mirrored on it."""
