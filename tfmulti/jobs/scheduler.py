"""Run jobs in order, each on its own GPUs as they come free."""

import collections
import contextlib
import math
import os
import queue
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from tfmulti.config.device_lists import Devices
from tfmulti.config.settings import Settings
from tfmulti.errors import Error
from tfmulti.hardware import gpus, survey
from tfmulti.hardware.reservation import POLL_SECONDS, Reservation, try_reserve, with_holders
from tfmulti.hardware.selection import Shortage, select
from tfmulti.jobs import signals
from tfmulti.jobs.handover import as_flag, popen_options
from tfmulti.jobs.job_list import Job
from tfmulti.jobs.journal import Journal, log_name
from tfmulti.jobs.output import JobLog
from tfmulti.jobs.process_trees import Process, Trees
from tfmulti.log import logger


@dataclass
class Result:
    """What has become of a job so far."""

    job: Job
    state: Literal["not run", "running", "succeeded", "failed", "interrupted", "skipped"]
    cause: str = ""
    where: str = ""
    log: str = ""
    start: float = 0.0
    end: float | None = None

    @property
    def seconds(self) -> float:
        return (self.end or time.monotonic()) - self.start if self.start else 0.0


class Observer(Protocol):
    def started(self, result: Result) -> None: ...
    def waiting(self, problem: str) -> None: ...
    def finished(self, result: Result) -> None: ...
    def stopping(self) -> None: ...


@dataclass(frozen=True)
class Pool:
    """The GPUs that the queue may use, and how many each job gets."""

    uuids: tuple[str, ...]
    per_job: int

    @property
    def slots(self) -> int:
        return len(self.uuids) // self.per_job if self.per_job else 1


def gpu_pool(devices: Devices | None, per_job: int | None) -> Pool:
    """Refuses at once what no amount of waiting could give."""
    inventory = with_holders(survey.survey())
    if per_job == 0 or devices == "cpu":
        select(Settings(devices=devices, num_gpus=per_job), inventory, as_flag)  # may contradict
        return Pool((), 0)
    named = select(Settings(devices="all" if devices is None else devices), inventory, as_flag)
    per_job = max(len(named.gpus), 1) if per_job == -1 else per_job or 1
    with contextlib.suppress(Shortage):
        select(Settings(num_gpus=per_job), _within(inventory, named.uuids), as_flag)
    for warning in inventory.warnings:
        logger.warning("%s", warning)
    return Pool(named.uuids, per_job)


def _within(inventory: gpus.Inventory, uuids: Sequence[str]) -> gpus.Inventory:
    marked = [
        gpu if gpu.uuid in uuids else replace(gpu, unusable=gpu.unusable or "not in --devices")
        for gpu in inventory.gpus
    ]
    return replace(inventory, gpus=tuple(marked))


def run(
    jobs: Sequence[Job], pool: Pool, journal: Journal, observer: Observer
) -> tuple[list[Result], int | None]:
    """Returns a result for every job, and the signal that stopped the queue, if one did."""
    results = [Result(job, "not run") for job in jobs]
    for result in results:
        if result.job.key in journal.succeeded:
            result.state, result.log = "skipped", journal.succeeded[result.job.key]
            observer.finished(result)
    left = [result for result in results if result.state == "not run"]
    journal.expect([result.job for result in left])
    with Trees() as trees:
        scheduler = _JobScheduler(pool, journal, observer, trees)
        stops = {signal.SIGINT, signal.SIGTERM, *signals.heeded([signal.SIGHUP])}
        with signals.handling(stops, scheduler.stop):
            scheduler.run(left)
    return results, scheduler.stopped_by


class _JobScheduler:
    def __init__(self, pool: Pool, journal: Journal, observer: Observer, trees: Trees) -> None:
        self.stopped_by: int | None = None
        self._pool, self._journal, self._observer, self._trees = pool, journal, observer, trees
        self._shell = shutil.which("bash") or "/bin/sh"
        self._running: dict[Process, tuple[Result, Reservation, JobLog]] = {}
        self._wake = queue.SimpleQueue[None]()  # safe to fill from a signal handler

    def stop(self, number: int) -> None:
        """For the signal with this number."""
        self.stopped_by = self.stopped_by or number
        self._wake.put(None)

    def run(self, results: Sequence[Result]) -> None:
        waiting = collections.deque(results)
        while (waiting or self._running) and not self.stopped_by:
            self._fill(waiting)
            if waiting or self._running:
                with contextlib.suppress(queue.Empty):
                    self._wake.get(timeout=POLL_SECONDS)
            self._collect()
            self._journal.flush()
        self._collect()
        if self._running:
            self._observer.stopping()
        self._trees.end(self._running)
        for process in list(self._running):
            # Even one that answers SIGTERM with exit code 0 has not done its work.
            self._finish(process, interrupted=True)

    def _fill(self, waiting: collections.deque[Result]) -> None:
        """Start as many of the first jobs as there are free GPUs for."""
        if not waiting or len(self._running) >= self._pool.slots:
            return
        settings = Settings(num_gpus=self._pool.per_job, wait=math.inf)
        inventory = _within(survey.survey(), self._pool.uuids)
        while waiting and len(self._running) < self._pool.slots and not self.stopped_by:
            command = waiting[0].job.command
            try:
                reservation = try_reserve(settings, self._marked(inventory), command, as_flag)
            except Error as error:  # even a GPU that is lost may come back; the others run on
                self._observer.waiting(error.problem if isinstance(error, Shortage) else str(error))
                return
            self._start(waiting.popleft(), reservation)

    def _marked(self, inventory: gpus.Inventory) -> gpus.Inventory:
        """Under `tfmulti run` all the GPUs are ours, and no lock keeps our jobs apart."""
        holders = {
            uuid: gpus.Process(process.pid, command=result.job.command)
            for process, (result, reservation, _) in self._running.items()
            for uuid in reservation.plan.uuids
        }
        marked = tuple(replace(gpu, holder=holders.get(gpu.uuid)) for gpu in inventory.gpus)
        return replace(inventory, gpus=marked)

    def _start(self, result: Result, reservation: Reservation) -> None:
        chosen = ",".join(str(gpu.number) for gpu in reservation.plan.gpus)
        result.where, result.start = f"GPU {chosen}" if chosen else "CPU", time.monotonic()
        options = popen_options(reservation)
        options["env"].setdefault("PYTHONUNBUFFERED", "1")  # so that a log can be followed
        try:
            with contextlib.ExitStack() as on_failure:
                log = self._journal.open_log(result.job)
                on_failure.callback(log.finish)
                # With the pipe's exit open in the job, it can print even after we are killed.
                options["pass_fds"].append(log.exit)
                process = self._trees.start(
                    [self._shell, "-c", "--", os.fsdecode(result.job.command.encode())],
                    stdin=subprocess.DEVNULL,
                    stdout=log.entry,
                    stderr=log.entry,
                    **options,
                )
                on_failure.pop_all()
        except OSError as error:
            reservation.release()
            result.state, result.cause, result.end = "failed", str(error), time.monotonic()
            self._observer.finished(result)
            return
        result.state, result.log = "running", log_name(result.job)
        self._running[process] = (result, reservation, log)
        self._observer.started(result)
        threading.Thread(target=self._watch, args=(process,), daemon=True).start()

    def _watch(self, process: Process) -> None:
        process.wait()
        self._wake.put(None)

    def _collect(self) -> None:
        ended = [process for process in self._running if process.returncode is not None]
        self._trees.end(ended)  # what a job leaves behind must not share the next job's GPUs
        for process in ended:
            self._finish(process)

    def _finish(self, process: Process, interrupted: bool = False) -> None:
        result, reservation, log = self._running.pop(process)
        reservation.release()
        log.finish()
        if log.cause:
            logger.warning("The log of line %d has gaps: %s.", result.job.line, log.cause)
        status, result.end = process.returncode, time.monotonic()
        if interrupted:
            result.state = "interrupted"
        else:
            result.state = "failed" if status else "succeeded"
            if status:
                result.cause = f"exit {status}" if status > 0 else f"signal {-status}"
            self._journal.record(result.job, status, result.seconds)
        self._observer.finished(result)
