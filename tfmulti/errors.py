"""The exceptions that tfmulti raises on purpose."""


class Error(Exception):
    """Base of every exception that tfmulti raises on purpose."""
