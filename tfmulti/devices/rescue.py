"""Save the variables of an XLA call that has run out of memory.

XLA takes over the memory of the variables that a call updates, and frees it if the call cannot
start. Each variable still points there, and freeing that again would end the process. The values
last until the memory is handed out anew, and the allocator's maps show whether it has been.
"""

import concurrent.futures
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tfmulti.compat import allocator
from tfmulti.compat.allocator import Buffer, MemoryMap
from tfmulti.devices.group import is_on
from tfmulti.devices.xla import team
from tfmulti.errors import Error


class LostValuesError(tf.errors.DataLossError, Error):
    """It is no `ResourceExhaustedError`, so that code which tries a smaller batch stops."""


@dataclasses.dataclass(frozen=True)
class _Freed:
    buffer: Buffer
    value: npt.NDArray[np.generic] | None  # None if it may have been overwritten


@contextlib.contextmanager
def rescuing() -> Iterator[None]:
    """Around calls that may update variables under XLA. It costs nothing until one fails."""
    began = time.time()
    try:
        yield
    except tf.errors.OpError as error:
        failures = allocator.take_failures(began) if tf.executing_eagerly() else {}
        # A GPU that waits inside XLA holds its variables' locks for ever.
        failures = {d: maps for d, maps in failures.items() if not team.failed_on([d])}
        if failures and (lost := _restore(_find_freed(failures))):
            text = (
                "A GPU ran out of memory, and XLA has dropped the values of variables such as "
                f"{lost[0].name.removesuffix(':0')}. Load your last checkpoint or build the model "
                "again, and go on with a smaller batch_size."
            )
            raise LostValuesError(None, None, text) from error
        raise


def from_stuck(failed: team.Team, *, is_full: bool) -> None:
    """Let no read of a stuck call's variables wait for the locks that its waiting GPUs hold.

    A GPU that `is_full` has left the call, so its copy becomes the only one. After another error no
    copy is known to be whole, and a variable without one raises when it is read.
    """
    failures = allocator.take_failures(failed.began)
    failures = {d: maps for d, maps in failures.items() if is_full and d not in failed.waiting}
    freed = _find_freed(failures) if failures else []
    lost = [entry.buffer.variable for entry in freed if entry.value is None]
    lost += _restore([entry for entry in freed if entry.value is not None])
    pairs = zip(failed.devices, failed.held, strict=True)
    handles = {id(handle) for device, held in pairs if device not in failures for handle in held}
    lost += [variable for variable in allocator.all_variables() if id(variable.handle) in handles]
    failed.is_rescued = allocator.abandon(lost)


def _find_freed(failures: Mapping[str, Sequence[MemoryMap]]) -> list[_Freed]:
    """Nothing here may allocate on a GPU, which would overwrite what is to be saved."""
    held = allocator.all_variables()
    buffers = {d: list(allocator.buffers_of(v for v in held if is_on(v, d))) for d in failures}
    began = time.time()
    # Side by side, since each waits 10 seconds where TensorFlow started before the scope.
    with concurrent.futures.ThreadPoolExecutor(len(failures)) as pool:
        list(pool.map(allocator.fail_on_purpose, failures))
    now = allocator.take_failures(began)
    return [
        entry
        for device, maps in failures.items()
        for entry in _freed_on(device, buffers[device], maps, now[device][-1])
    ]


def _freed_on(
    device: str, buffers: Sequence[Buffer], failures: Sequence[MemoryMap], now: MemoryMap
) -> list[_Freed]:
    freed = [
        b for b in buffers if not now.holds(b) and any(failure.holds(b) for failure in failures)
    ]
    for buffer in freed:
        allocator.never_free(buffer.tensor)
    before = [failure for failure in failures if all(map(failure.holds, freed))]
    # An allocation that has come and gone since the failure may have lain anywhere.
    is_known = bool(before) and not now.has_passing_allocations(since=before[-1])
    values = [b.tensor.numpy() if is_known and now.is_free(b) else None for b in freed]
    if tf.config.experimental.get_memory_info(device)["current"] > now.in_use:  # by another thread
        values = [None] * len(freed)
    return list(map(_Freed, freed, values))


def _restore(freed: Sequence[_Freed]) -> list[tf.Variable]:
    """Give each variable new memory and its value. Returns those whose value is lost."""
    saved = {id(entry.buffer.variable.handle): entry.value for entry in freed}

    def value_of(variable: tf.Variable) -> npt.NDArray[np.generic] | None:
        copies = (variable, *allocator.equal_copies(variable))
        values = (saved[id(c.handle)] if id(c.handle) in saved else c.numpy() for c in copies)
        return next((value for value in values if value is not None), None)

    lost = []
    for buffer in sorted((entry.buffer for entry in freed), key=lambda buffer: -buffer.size):
        variable, value = buffer.variable, value_of(buffer.variable)
        is_restored = value is not None
        if value is None:
            value = np.zeros(buffer.tensor.shape, variable.dtype.as_numpy_dtype)
        try:
            with tf.device(variable.device):
                tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.identity(value))
        except tf.errors.OpError:  # another thread has taken the room
            is_restored = False
        if not is_restored:
            lost.append(variable)
    return lost
