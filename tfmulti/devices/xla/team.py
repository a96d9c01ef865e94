"""GPUs that run one XLA program side by side, with its collectives inside.

XLA ignores TensorFlow's cancellation. If one GPU fails, the others wait for it for ever, and hold
the locks of their variables. So no program starts before all GPUs have compiled it and have room
for it, and each GPU is called from a thread of its own, which the caller can leave behind.
"""

import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeAlias

import tensorflow as tf

from tfmulti.compat.xla import executables, native, programs
from tfmulti.devices.xla import compile_cache

Arguments: TypeAlias = Sequence[Sequence[tf.Tensor]]  # for each device
_Work: TypeAlias = Callable[[int], list[tf.Tensor]]  # is told the number of its device
_Call: TypeAlias = futures.Future[list[tf.Tensor]]
_Job: TypeAlias = tuple[_Work, list[_Call]]

_GRACE = 3.0  # seconds that the other GPUs get to end their calls, after one has failed
_ROW = 256  # float32 numbers

# For each team, two keys of groups and an id for each GPU. No strategy's keys come near.
_numbers = itertools.count(1 << 24, 1000)
_watchdogs = functools.cache(native.Watchdogs)
_failed: list["Team"] = []  # and so kept: to free what a failed call has held can abort the process


class OutsideError(Exception):
    """The collectives must stay outside XLA, and nothing has changed. The message says why."""


class StuckError(Exception):
    """One GPU has failed, and others wait for it."""


class Team:
    """Some GPUs of this process. Only one thread at a time may use teams."""

    def __init__(self, devices: Sequence[str], *, compares_copies: bool = False) -> None:
        self.devices = tuple(devices)
        self.group_key = next(_numbers)
        self.compares_copies = compares_copies
        self.doubt = ""  # why its results are no longer trusted
        self.failure: BaseException | None = None
        self.began = 0.0  # the time of the last call
        self.held: Arguments = ()  # by a call that has failed
        self.waiting: list[str] = []  # the GPUs that are still in that call
        self.is_rescued: bool | None = None  # whether its variables could all be saved, once tried
        self._queues: list[queue.SimpleQueue[_Job]] = [queue.SimpleQueue() for _ in devices]
        for number in range(len(devices)):
            name = f"tfmulti-xla-{number}"
            threading.Thread(target=self._serve, args=[number], name=name, daemon=True).start()
        try:
            self.order = self._find_order()  # the device of each rank
            self._connect()
        except (tf.errors.OpError, StuckError) as error:
            raise OutsideError(f"XLA could not connect the GPUs: {first_line(error)}") from None

    def compile(self, name: str, arguments: Arguments, results: int) -> int:
        """Compile a function on the first GPU and load it on the rest. Returns its bytes."""
        dropped = _watchdogs().dropped
        with compile_cache.sharing([name]), _watchdogs():
            for device, given in zip(self.devices, arguments, strict=True):
                try:
                    with tf.device(device):
                        programs.compile_only(name, given, results)
                except tf.errors.OpError as error:
                    cause = first_line(error)
                    raise OutsideError(f"XLA cannot compile the step with them: {cause}") from None
                files = compile_cache.files_of([name])
                if len(files) != 1:
                    raise OutsideError("the GPUs would not run the same executable")
            try:
                needed = executables.bytes_to_run(files[0])
            except ValueError:
                raise OutsideError("this TensorFlow does not tell the memory it needs") from None
        if _watchdogs().dropped == dropped:
            raise OutsideError("this TensorFlow may start a thread for every step")
        return needed

    def require_room(self, needed: int) -> None:
        """Take that many bytes on every GPU, and give them back for the program to take."""
        with tf.device("CPU:0"):
            shape = tf.constant([needed // (4 * _ROW) + 1, _ROW])
        for device in self.devices:
            try:
                with tf.device(device):
                    tf.raw_ops.Empty(shape=shape, dtype=tf.float32)
            except tf.errors.ResourceExhaustedError:
                gpu = device.removeprefix("/device:")
                raise OutsideError(f"{gpu} has no room for the step as one program") from None

    def run(self, name: str, arguments: Arguments, results: int) -> list[list[tf.Tensor]]:
        """Each GPU's results. If any is left in its call, the team has a `failure`."""
        self.began = time.time()
        try:
            return self._on_each(lambda number: programs.call(name, arguments[number], results))
        finally:
            if self.failure:
                self.held = arguments
                _failed.append(self)

    def _on_each(self, work: _Work) -> list[list[tf.Tensor]]:
        calls: list[_Call] = [futures.Future() for _ in self.devices]
        with _watchdogs():
            try:
                self._queues[0].put((work, calls))
                futures.wait(calls, return_when=futures.FIRST_EXCEPTION)
            except BaseException as interruption:  # the GPUs' variables must not be left half way
                self.failure = interruption
                if futures.wait(calls, _GRACE).done or calls[0].running():
                    futures.wait(calls, return_when=futures.FIRST_EXCEPTION)
                raise
            finally:
                self._look_for_stuck(calls)
        return [call.result() for call in calls]

    def _look_for_stuck(self, calls: Sequence[_Call]) -> None:
        """If all GPUs have failed, none waits, and the error is an ordinary one."""
        error = next(filter(None, (call.exception() for call in calls if call.done())), None)
        if error and futures.wait(calls, _GRACE).not_done:
            self.failure = error
            self.waiting = [d for d, c in zip(self.devices, calls, strict=True) if not c.done()]
            raise StuckError(first_line(error))
        if not any(call.running() for call in calls):
            self.failure = None

    def _serve(self, number: int) -> None:
        with tf.device(self.devices[number]):
            while True:
                self._work(number, *self._queues[number].get())

    def _work(self, number: int, work: _Work, calls: list[_Call]) -> None:
        calls[number].set_running_or_notify_cancel()
        for other in self._queues[1:] if number == 0 else ():  # where no Ctrl-C can come between
            other.put((work, calls))
        try:
            calls[number].set_result(work(number))
        except Exception as error:
            calls[number].set_exception(error)

    def _find_order(self) -> tuple[int, ...]:
        """TensorFlow ranks a group's GPUs along their links. An all-gather by copies shows how."""

        def gather(number: int) -> list[tf.Tensor]:
            numbers = tf.raw_ops.CollectiveGatherV2(
                input=[float(number)],
                group_size=len(self.devices),
                group_key=self.group_key + 1,
                instance_key=0,
                ordering_token=[],
                communication_hint="ring",
            )
            return [numbers]

        order = tuple(int(number) for number in self._on_each(gather)[0][0].numpy())
        if sorted(order) != list(range(len(self.devices))):
            raise OutsideError("the GPUs' ranks could not be found out")
        return order

    def _connect(self) -> None:
        """Form the group and start NCCL, while the GPUs still have room for it.

        XLA wants ids that count up with the ranks. A group keeps those that it was formed with, and
        XLA finds its communicators by them, so every team takes new ones.
        """
        for rank, number in enumerate(self.order):
            native.set_global_id(self.devices[number], self.group_key + rank)
        with tf.device("CPU:0"):
            zero = tf.constant([0.0])
        function = tf.function(self.all_reduce, jit_compile=True, autograph=False)
        concrete = function.get_concrete_function(zero)
        concrete.add_to_graph()
        self._on_each(lambda _: programs.call(concrete.name.decode(), [zero], 1))

    def all_reduce(self, tensor: tf.Tensor) -> tf.Tensor:
        """The op that sums over the team, for a function that XLA compiles."""
        return tf.raw_ops.CollectiveReduceV2(
            input=tensor,
            group_size=len(self.devices),
            group_key=self.group_key,
            instance_key=0,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            communication_hint="nccl",
        )


def failed_on(devices: Sequence[str]) -> Team | None:
    """The team that has left one of these devices in the middle of a program, if any."""
    return next((team for team in _failed if not set(team.devices).isdisjoint(devices)), None)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
