"""The exceptions that tfmulti raises on purpose."""


class Error(Exception):
    """Base of every exception that tfmulti raises on purpose."""


class RequestError(Error):
    """Settings that are wrong, or that this machine cannot meet. No traceback helps with these."""
