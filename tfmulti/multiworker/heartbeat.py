"""Notice a worker that has gone or keeps the others waiting, and end the wait with its name.

One thread exchanges a `Status` with all workers several times a second. Another looks at how long
this worker has been waiting, and aborts its collectives when that is hopeless.
"""

import concurrent.futures
import contextlib
import faulthandler
import json
import math
import os
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfmulti import lifetimes
from tfmulti.compat import workers
from tfmulti.errors import Error
from tfmulti.log import logger
from tfmulti.multiworker import status, transport
from tfmulti.multiworker.gate import Gate
from tfmulti.multiworker.status import Failure, Leaving, Status

INTERVAL = 0.25  # seconds
_POLL = 0.002  # seconds between two looks at the latest heartbeats
_OVERDUE = 2.0  # seconds without a heartbeat, after which the peers' servers are asked
_FAREWELL = 3.0  # seconds that a worker stays for the others to finish their last step
_PATIENCE = 16  # heartbeats in which a slower worker may yet run into the same error by itself
_UNWINDING = 10.0  # seconds that an abort gets to end the waits
_LONGEST_ERROR = 2000  # characters that are passed on
_VERDICT = re.compile(r"<tfmulti>(.*?)</tfmulti>", re.DOTALL)  # TensorFlow passes an abort on
_ADJUST = "To wait longer, pass tfmulti.scope(peer_timeout=SECONDS) or set TFMULTI_PEER_TIMEOUT."
_SAME_CALLS = "every worker must make every call that trains, evaluates or predicts."
_NCCL = (
    "If no step has ended yet, NCCL probably cannot connect the workers. Set NCCL_SOCKET_IFNAME "
    "to the network interface that joins their hosts, as in NCCL_SOCKET_IFNAME=eth0, and "
    "NCCL_DEBUG=INFO to see what it tries. all_reduce='ring' does without NCCL."
)


class Watch:
    """This worker's view of the others."""

    def __init__(
        self, addresses: Sequence[str], worker: int, timeout: float, gate: Gate | None
    ) -> None:
        self.timeout = timeout
        self.all_here = False
        # By topic. Each gets a message's sender and value, on the thread of the heartbeats.
        self.listeners: dict[str, Callable[[int, Any], None]] = {}
        self.lone_restores = 0  # rises at a barrier before which only some workers have restored
        self._outbox: list[object] = []
        self._hurry = threading.Event()  # the next heartbeat is wanted at once
        self._stays_until: float = -1  # barriers
        self._gate = gate
        self._addresses = addresses
        self._worker = worker
        self._others = [other for other in range(len(addresses)) if other != worker]
        self._waits: dict[object, float] = {}
        self._own = Status()
        self._changing = threading.RLock()  # for `_own`
        self._in_nccl = False  # whether the last barrier is a step that uses NCCL
        self._heard = [Status()] * len(addresses)
        self._heard_at = time.monotonic()
        self._verdict: str | None = None
        self._left = threading.Event()
        self._heartbeats = threading.Thread(
            target=self._send_heartbeats, name="tfmulti-heartbeat", daemon=True
        )
        self._guard = threading.Thread(target=self._check_waits, name="tfmulti-watch", daemon=True)

    def start(self) -> None:
        """Wait until every worker's server is up."""
        began, missing, told = time.monotonic(), self._others, False
        while missing := [i for i, state in self._probe(missing).items() if state != "up"]:
            if self._gate:
                self._gate.refuse_strangers(self.names)
                if self._gate.has_failed:
                    raise Error(self._lost())
            waited = time.monotonic() - began
            if waited > self.timeout:
                raise Error(
                    f"Waited {self.timeout:g} s for {self.names(missing)}, which never came. Check "
                    f"its log, and that its port can be reached from here. If this host reaches it "
                    "from an address that the cluster does not list, as through NAT, add that to "
                    "TFMULTI_ALLOWED_HOSTS there. Set that to `all` on all workers or on none. "
                    f"{_ADJUST}"
                )
            if waited > 10 and not told:
                logger.info("Waiting up to %g s for %s.", self.timeout, self.names(missing))
                told = True
            time.sleep(0.1)
        self._heartbeats.start()
        self._guard.start()
        lifetimes.at_exit(self._leave)

    def names(self, which: Sequence[int], joiner: str = " and ") -> str:
        """Workers by number and address."""
        return joiner.join(f"worker {worker} ({self._addresses[worker]})" for worker in which)

    @property
    def is_waiting(self) -> bool:
        """Whether any thread of this worker is waiting for the others."""
        return bool(self._waits)

    @property
    def failed_steps(self) -> int:
        """Rises when a step fails, and on the other workers at their next exchange."""
        return self._own.failed_steps

    def status(self) -> Status:
        """This worker's state now."""
        with self._changing:
            return self._own._replace(waiting=self.is_waiting)

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Around a call that all workers make. Its exception reaches those that wait inside it."""
        with self._changing:
            number = self._own.calls + 1
            self.change(calls=number, unfinished=[*self._own.unfinished, number])
        failures = []
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            failures.append(Failure(number, name, _summary(error)))
            raise
        finally:
            with self._changing:
                self.change(
                    unfinished=[call for call in self._own.unfinished if call != number],
                    failures=[*self._own.failures, *failures],
                )

    @contextlib.contextmanager
    def waiting(self, *, barrier: bool = True, step: str | None = None) -> Iterator[None]:
        """Around any wait for the others. A `barrier` is one that all reach in the same order.

        For a step, `step` is its kind of all-reduce.
        """
        if self._verdict:
            raise Error(self._verdict)
        token = object()
        with self._changing:
            if barrier:
                self.change(barriers=self._own.barriers + 1, in_step=bool(step))
                self._in_nccl = step == "nccl"
            self._waits[token] = time.monotonic()
        try:
            yield
        except tf.errors.OpError as error:
            if step:
                self.change(failed_steps=self.failed_steps + 1)
            self._verdict = self._verdict or _passed_on(error) or self._lost()
            if self._verdict:
                raise Error(self._verdict) from None
            raise
        finally:
            del self._waits[token]

    def check_barrier(self, everyone: Sequence[Status]) -> None:
        """Raise the error of a worker that has come to this barrier from a failed call."""
        if found := status.abandoned([theirs._replace(waiting=True) for theirs in everyone]):
            self._verdict = self._verdict or self._failed(*found)
            raise Error(self._verdict)
        # An error that all workers caught may have hit them at different places.
        self.change(barriers=max(theirs.barriers for theirs in everyone))
        self.change(failed_steps=max(theirs.failed_steps for theirs in everyone))
        if len({theirs.restores for theirs in everyone}) > 1:
            self.lone_restores += 1
        self.change(restores=0)

    def send(self, topic: str, value: object) -> None:
        """Give `value`, which must be JSON, to every worker's listener with a heartbeat."""
        with self._changing:
            self._outbox.append([topic, value])
        self._hurry.set()

    def wait_until(self, is_met: Callable[[Sequence[Status]], bool]) -> None:
        """Wait until the workers' heartbeats meet a condition, or have ended."""
        with self.waiting(barrier=False):
            self.stay_until(is_met, math.inf)
        if self._verdict:
            raise Error(self._verdict)

    def stay_until(self, is_met: Callable[[Sequence[Status]], bool], seconds: float) -> None:
        """The same for at most so long, and with no error, whatever has become of the others."""
        deadline = time.monotonic() + seconds
        while self._heartbeats.is_alive() and not self._verdict and not is_met(self._heard):
            now = time.monotonic()
            if now > deadline or (not self._waits and self._is_overdue(now) and self._lost()):
                return
            self._hurry.set()
            time.sleep(_POLL)

    def leave_together(self, *, always: bool = False) -> None:
        """If the program ends before its next barrier, or `always`, stay until the others' have."""
        self._stays_until = max(self._stays_until, math.inf if always else self._own.barriers)

    def end_program(self) -> None:
        """Tell the others that this worker's program has ended."""
        if self._own.ended:
            return
        self.change(ended=True)
        self._hurry.set()
        if (barriers := self._own.barriers) <= self._stays_until:
            self.stay_until(lambda heard: all(s.is_past(barriers) for s in heard), self.timeout)

    def _is_overdue(self, now: float) -> bool:
        return now - self._heard_at > _OVERDUE

    def change(self, **fields: object) -> None:
        """Set fields of this worker's `Status`."""
        with self._changing:
            self._own = self._own._replace(**fields)  # type: ignore[arg-type]

    def _send_heartbeats(self) -> None:
        """All workers hear the same heartbeats, so they come to a verdict at the same one."""
        channel = transport.Channel(transport.HEARTBEATS, self._worker, len(self._addresses))
        before, streak = "", 0
        try:
            while True:
                self._hurry.clear()
                heard = self._exchange(channel)
                self._heard, self._heard_at, self.all_here = heard, time.monotonic(), True
                suspicion, is_certain = self._hopeless(heard)
                before, streak = suspicion, streak + 1 if suspicion == before else 0
                if suspicion and (is_certain or streak >= _PATIENCE):
                    self._verdict = self._verdict or suspicion
                    return
                leaving = max(theirs.leaving for theirs in heard)
                if leaving == Leaving.NOW or (leaving and not any(s.waiting for s in heard)):
                    return
                self._forget(heard)
                if suspicion:  # patience is counted in heartbeats
                    time.sleep(INTERVAL)
                else:
                    self._hurry.wait(INTERVAL)
        except tf.errors.OpError as error:  # else whoever waits next finds out why
            self._verdict = self._verdict or _passed_on(error)

    def _exchange(self, channel: transport.Channel) -> list[Status]:
        """A worker's messages arrive before the status that it had after sending them."""
        with self._changing:
            own, self._outbox = [self.status(), self._outbox], []
        everyone = [json.loads(sent) for sent in channel.exchange(json.dumps(own).encode())]
        for sender, (_, messages) in enumerate(everyone):
            for topic, value in messages:
                self.listeners[topic](sender, value)
        return [Status.from_json(state) for state, _ in everyone]

    def _hopeless(self, heard: Sequence[Status]) -> tuple[str, bool]:
        """Why the present waits seem unable to end, if they do, and whether that is certain."""
        if found := status.abandoned(heard):
            return self._failed(*found), bool(heard[found[0]].leaving)
        if pair := status.crossed(heard):
            return (
                f"The workers have taken different paths: {self.names(pair[:1])} is in a step "
                f"that {self.names(pair[1:])} has skipped. Look for an exception that it caught, "
                f"or a loop that it left early: {_SAME_CALLS}"
            ), False
        return "", False

    def _forget(self, heard: Sequence[Status]) -> None:
        """Drop the errors that all workers are past."""
        with self._changing:
            failures = self._own.failures
            self.change(
                failures=[f for f in failures if not all(b.has_left(f.call) for b in heard)]
            )

    def _failed(self, worker: int, failure: Failure) -> str:
        return (
            f"{failure.name} failed on {self.names([worker])}, so the workers cannot go on "
            f"together and must all start again. Its error was:\n{failure.error}"
        )

    def _check_waits(self) -> None:
        while not self._left.wait(INTERVAL):
            now = time.monotonic()
            waited = now - min(list(self._waits.values()), default=now)
            if min(waited, now - self._heard_at) > _OVERDUE:
                self._verdict = self._verdict or self._lost()
            if waited > self.timeout and self._waits:
                self._verdict = self._verdict or self._stuck()
            if self._verdict:
                self._abort()
                return

    def _abort(self) -> None:
        """End the waits, or else the process, which would hold its GPUs for ever."""
        pending = set(self._waits)
        in_nccl = bool(pending) and self._in_nccl
        if in_nccl:
            logger.error("%s", self._verdict)
        # A stuck start of NCCL holds a lock that the abort waits for, and with it the GIL.
        with _exiting_after(_UNWINDING) if in_nccl else contextlib.nullcontext():
            workers.abort(f"<tfmulti>{self._verdict}</tfmulti>")
        if not self._left.wait(_UNWINDING) and pending & set(self._waits):
            if not in_nccl:
                logger.error("%s", self._verdict)
            os._exit(1)

    def _probe(self, which: Sequence[int]) -> dict[int, str]:
        try:
            with concurrent.futures.ThreadPoolExecutor(32) as pool:
                return dict(
                    zip(which, pool.map(workers.probe, which, [2] * len(which)), strict=True)
                )
        except RuntimeError:  # no threads can start once the program is ending
            return {worker: workers.probe(worker, 2) for worker in which}

    def _lost(self) -> str | None:
        gone = [each for each, state in self._probe(self._others).items() if state == "gone"]
        if self._gate and self._gate.has_failed:
            return (
                f"The relay of {self.names([self._worker])}, a process that carries its traffic, "
                "was killed or crashed. All workers must start again."
            )
        if not gone:
            return None
        now = [self.status() if i == self._worker else each for i, each in enumerate(self._heard)]
        if found := status.abandoned(now):
            return self._failed(*found)
        if any(self._heard[worker].leaving for worker in gone):
            return self._ended(gone)
        return f"Lost {self.names(gone)}: it was killed, it crashed or its network is down."

    def _ended(self, which: Sequence[int]) -> str:
        return (
            f"The program ended on {self.names(which)}, and the others need it here. If its "
            f"log shows no error, it skipped this call: {_SAME_CALLS}"
        )

    def _stuck(self) -> str:
        if ending := [other for other in self._others if self._heard[other].leaving == Leaving.NOW]:
            return self._ended(ending)  # its server answers until Python has shut down
        late = [other for other in self._others if not self._heard[other].waiting]
        state = "stuck"
        if time.monotonic() - self._heard_at > min(_OVERDUE, self.timeout / 2):
            silent = [i for i, answer in self._probe(self._others).items() if answer != "up"]
            late, state = (silent, "stuck or cut off") if silent else (late, state)
        if late:
            return f"Waited {self.timeout:g} s for {self.names(late)}, which is {state}. {_ADJUST}"
        if self._in_nccl:
            return f"Waited {self.timeout:g} s in a step that all workers are in. {_NCCL} {_ADJUST}"
        return (
            f"Waited {self.timeout:g} s for {self.names(self._others, ' or ')}. It is stuck inside "
            f"a step, or the workers have taken different paths through the program. {_ADJUST}"
        )

    def _leave(self) -> None:
        """Let the others finish with us, and have no thread inside TensorFlow when Python ends."""
        self.end_program()
        for leaving in (Leaving.WHEN_DONE, Leaving.NOW):
            self.change(leaving=leaving)
            self._heartbeats.join(_FAREWELL)
        self._left.set()
        if self._heartbeats.is_alive():
            workers.abort("This worker has ended.")
        self._heartbeats.join(_FAREWELL)
        self._guard.join(_FAREWELL)
        time.sleep(INTERVAL)  # for our last answers to go out


def _passed_on(error: tf.errors.OpError) -> str | None:
    found = _VERDICT.search(error.message)
    return found[1] if found else None


def _summary(error: BaseException) -> str:
    """The type and message. TensorFlow's put the cause after a long trace, so the end is kept."""
    text = "".join(traceback.format_exception_only(error)).strip()
    half = _LONGEST_ERROR // 2
    text = text if len(text) <= _LONGEST_ERROR else f"{text[:half]}\n...\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def _exiting_after(seconds: float) -> Iterator[None]:
    """End the process with code 1 if the block takes longer, even while it holds the GIL."""
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
