"""What a failed check raises."""


class FaultError(Exception):
    """The partitioned program may not compute what the step does. This is a bug of tfmulti's."""
