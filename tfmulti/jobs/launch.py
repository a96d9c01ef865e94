"""Run a script as several workers on this machine, and end them all when one fails."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO

from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware import survey
from tfmulti.hardware.clusters import ports, secret
from tfmulti.hardware.clusters.cluster import alone
from tfmulti.hardware.gpus import count, numbers
from tfmulti.hardware.reservation import Reservation, reserve
from tfmulti.jobs import signals
from tfmulti.jobs.handover import as_flag, popen_options
from tfmulti.jobs.process_trees import Process, Trees
from tfmulti.log import logger

GRACE_PERIOD = 120.0  # seconds that pre-empted workers get for their backup

_PREEMPTIONS = (signal.SIGTERM, signal.SIGUSR1)
_PREEMPTED = {128 + number for number in _PREEMPTIONS}  # a worker's exit code after its backup
_STOPS = (signal.SIGINT, signal.SIGHUP, *_PREEMPTIONS)

_writing = threading.Lock()


def run(
    command: Sequence[str],
    workers: int,
    max_restarts: int,
    settings: Settings,
    grace_period: float = GRACE_PERIOD,
) -> int:
    """Returns 0, or the exit code of the last attempt's first failure, negative for a signal."""
    reservation = reserve(settings, survey.survey, shlex.join(command), as_flag)
    try:
        shares = _divide(reservation, workers, settings)
        stops: list[int] = []
        with Trees() as trees, signals.handling(signals.heeded(_STOPS), stops.append):
            status = _attempt(trees, command, shares, stops, grace_period)
            for restart in range(1, max_restarts + 1):
                if stops or not status:
                    break
                logger.warning(
                    "Starting all workers again: restart %d of %d.", restart, max_restarts
                )
                status = _attempt(trees, command, shares, stops, grace_period)
            return -stops[0] if stops else status
    finally:
        reservation.release()


def _divide(reservation: Reservation, workers: int, settings: Settings) -> list[Reservation]:
    """As many GPUs for each worker. GPUs that are left over are given back."""
    plan = reservation.plan
    reservation.warn()
    each, spare = divmod(len(plan.gpus), workers)
    named = settings.devices not in (None, "all") or (settings.num_gpus or 0) > 0
    if plan.gpus and (not each or (spare and named)):
        raise RequestError(
            f"{workers} workers cannot share {count(len(plan.gpus))} evenly: "
            f"{numbers(plan.gpus)} ({plan.reason}).\nPass --workers {len(plan.gpus)}, or "
            f"--num_gpus {max(each, 1) * workers}, or --devices cpu to run on the CPU."
        )
    if idle := plan.gpus[each * workers :]:
        logger.warning("Every worker needs as many GPUs, which leaves out %s.", numbers(idle))
    shares = []
    for worker in range(workers):
        own = replace(plan, gpus=plan.gpus[worker * each : (worker + 1) * each])
        claims = {uuid: claim for uuid, claim in reservation.claims.items() if uuid in own.uuids}
        shares.append(Reservation(own, claims))
    for gpu in idle:
        if claim := reservation.claims.pop(gpu.uuid, None):
            claim.release()
    return shares


def _attempt(
    trees: Trees,
    command: Sequence[str],
    shares: Sequence[Reservation],
    stops: list[int],
    grace_period: float,
) -> int:
    """Returns the first failure's exit code. A signal that stopped all goes into `stops`."""
    cluster = {"worker": _free_addresses(len(shares))}
    access = _access()
    processes: list[Process] = []
    ended: list[tuple[int, int]] = []  # workers and their exit codes, in the order that they ended
    threads = []

    def start(function: Callable[..., object], *args: object) -> None:
        threads.append(threading.Thread(target=function, args=args, daemon=True))
        threads[-1].start()

    try:
        for worker, share in enumerate(shares):
            options = popen_options(share)
            environment = alone(options["env"])
            environment.pop("TFMULTI_DISTRIBUTION_STRATEGY", None)  # or each might train by itself
            environment.pop("TFMULTI_ALLOWED_HOSTS", None)
            environment.update(access)
            environment.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL listens too
            task = {"type": "worker", "index": worker}
            environment["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
            environment.setdefault("PYTHONUNBUFFERED", "1")
            pipes = {
                "stdin": subprocess.DEVNULL,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
            }
            process = trees.start(
                command, env=environment, bufsize=0, pass_fds=options["pass_fds"], **pipes
            )
            processes.append(process)
            prefix = f"[worker {worker}] ".encode()
            start(_relay, process.stdout, sys.stdout.fileno(), prefix)
            start(_relay, process.stderr, sys.stderr.fileno(), prefix)
            start(lambda number, own: ended.append((number, own.wait())), worker, process)
        while not stops and len(ended) < len(shares) and not any(code for _, code in ended):
            time.sleep(0.05)
        failure = next(((worker, code) for worker, code in ended if code), None)
        if stops or (failure and failure[1] in _PREEMPTED):
            _await_backup(processes, stops, grace_period)
    finally:
        trees.end(processes)
        for thread in threads:
            thread.join(1 if stops else 30)  # the last lines may be waiting for a slow reader
    if stops or not failure:
        return 0
    worker, code = failure
    if all(process.returncode in _PREEMPTED for process in processes):
        stops.append(code - 128)
        logger.info("All workers stopped on %s.", signal.Signals(stops[0]).name)
        return 0
    how = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
    logger.error("Worker %d %s, so all were stopped.", worker, how)
    return code


def _access() -> dict[str, str]:
    """The variables that say who may connect. `all` counts only where nothing else could run."""
    if os.environ.get("TFMULTI_ALLOWED_HOSTS", "").strip() == "all" and not ports.can_guard():
        return {"TFMULTI_ALLOWED_HOSTS": "all"}
    return {secret.VARIABLE: secret.new()}


def _await_backup(processes: Sequence[Process], stops: Sequence[int], grace_period: float) -> None:
    """Pass on each kind of pre-emption once, and wait for the workers to end. Ctrl-C cuts in."""
    deadline, passed = time.monotonic() + grace_period, set[int]()
    while set(stops) <= set(_PREEMPTIONS) and any(p.returncode is None for p in processes):
        for number in set(stops) - passed:
            passed.add(number)
            for process in processes:  # not their children, which may load the last step's data
                process.send_signal(number)
            name = signal.Signals(number).name
            logger.info("Passed %s on. The workers have %g s to stop.", name, grace_period)
        if time.monotonic() >= deadline:
            logger.warning(
                "The workers did not stop within %g s, so they are ended, and the next run may "
                "resume from an earlier backup. To wait longer, pass --grace_period SECONDS.",
                grace_period,
            )
            return
        time.sleep(0.05)


def _free_addresses(wanted: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(wanted)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def _relay(source: IO[bytes], target: int, prefix: bytes) -> None:
    """Copy whole lines, so that workers never write into each other's."""
    pending = b""
    with source:
        while chunk := source.read(1 << 16):
            *lines, pending = (pending + chunk).split(b"\n")
            # A progress bar redraws its line again and again, and only its last state is kept.
            pending = pending[pending.rfind(b"\r", 0, -1) + 1 :]
            _write(target, prefix, lines)
    _write(target, prefix, [pending] if pending else [])


def _write(target: int, prefix: bytes, lines: Sequence[bytes]) -> None:
    shown = (line.removesuffix(b"\r").rpartition(b"\r")[2] for line in lines)
    text = memoryview(b"".join(prefix + line + b"\n" for line in shown))
    with _writing, contextlib.suppress(OSError):  # a reader that has left must not stop training
        while text:
            text = text[os.write(target, text) :]
