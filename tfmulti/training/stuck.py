"""The error for GPUs that a failure has left in the middle of an XLA program."""

from tfmulti.devices import rescue
from tfmulti.devices.group import Group
from tfmulti.devices.xla import team
from tfmulti.errors import Error
from tfmulti.training import out_of_memory

_REMEDY = (
    "The step's collectives ran inside XLA, which cannot call the other GPUs back. So this process "
    "can no longer {}: {}end it, or restart the notebook's kernel. With "
    "tfmulti.scope(xla_collectives=False), a process outlives such an error."
)


def check(group: Group) -> None:
    """Raise, where a step would wait for ever. The first time, save what can be saved."""
    failed = team.failed_on(group.devices)
    if failed is None or (failure := failed.failure) is None:
        return
    is_full = out_of_memory.is_full(failure)
    if failed.waiting and failed.is_rescued is None:
        failed.is_rescued = False
        rescue.from_stuck(failed, is_full=is_full)
    if failed.is_rescued:
        remedy = _REMEDY.format("run a step", "keep the model with model.save(...), and then ")
    else:
        remedy = _REMEDY.format("train, read or save the model", "")
    if isinstance(failure, KeyboardInterrupt):
        raise Error(f"A step was interrupted twice. {remedy}") from failure
    if is_full:
        text = f"A GPU ran out of memory in a step. Try a smaller batch_size.\n{remedy}"
        raise out_of_memory.OutOfMemoryError(None, None, text) from failure
    raise Error(f"A GPU failed in a step: {failure}\n{remedy}") from failure
