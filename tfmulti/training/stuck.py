"""The error for GPUs that a failure has left in the middle of an XLA program."""

from tfmulti.compat import allocator
from tfmulti.devices.group import Group
from tfmulti.devices.xla import team
from tfmulti.errors import Error
from tfmulti.training import out_of_memory

_REMEDY = (
    "The step's collectives ran inside XLA, which cannot call the other GPUs back. So this process "
    "can no longer train, read or save the model: end it, or restart the notebook's kernel. With "
    "tfmulti.scope(xla_collectives=False), a process outlives such an error."
)


def check(group: Group) -> None:
    """Raise, where any use of the model's variables would wait for ever."""
    failure = team.failure_on(group.devices)
    if failure is None:
        return
    allocator.take_failures(0)  # or `rescue` would read those variables
    if isinstance(failure, KeyboardInterrupt):
        raise Error(f"A step was interrupted twice. {_REMEDY}") from failure
    if out_of_memory.is_full(failure):
        text = f"A GPU ran out of memory in a step. Try a smaller batch_size.\n{_REMEDY}"
        raise out_of_memory.OutOfMemoryError(None, None, text) from failure
    raise Error(f"A GPU failed in a step: {failure}\n{_REMEDY}") from failure
