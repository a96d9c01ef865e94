"""The exceptions that tfmulti raises on purpose."""


class Error(Exception):
    """Base of every exception that tfmulti raises on purpose.

    Example:
        >>> import tfmulti
        >>> try:
        ...     tfmulti.scope(dtype="fp13")
        ... except tfmulti.Error:
        ...     print("The message names the setting and what it takes.")
        The message names the setting and what it takes.
    """


class RequestError(Error):
    """Settings that are wrong, or that this machine cannot meet. No traceback helps with these."""
