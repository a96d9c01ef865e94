"""`tfmulti queue`."""

import argparse
import collections
import datetime
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tfmulti.cli import display, options
from tfmulti.config import settings
from tfmulti.jobs import job_list, journal, output, scheduler
from tfmulti.jobs.scheduler import Result
from tfmulti.log import counted, logger

_COLOURS = {"succeeded": "green", "failed": "red", "interrupted": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="shell commands, one a line; - reads stdin")
    parser.add_argument(
        *options.spellings("num_gpus"), metavar="N", help="GPUs for each job: 1 by default"
    )
    parser.add_argument("--devices", metavar="LIST", help="use only these GPUs, such as 0,2")
    parser.add_argument("--resume", action="store_true", help="skip the jobs that succeeded before")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="FILE.logs by default")


def run(arguments: argparse.Namespace) -> int:
    with output.lossy_streams() as results:
        status = _run(arguments)
        if results.cause:
            logger.warning("The table of results could not be written: %s.", results.cause)
    return status


def _run(arguments: argparse.Namespace) -> int:
    per_job = settings.combine({}, {"num_gpus": arguments.num_gpus}, {})
    variables = {"devices": os.environ.get("TFMULTI_DEVICES")}
    pool = settings.combine({}, {"devices": arguments.devices}, variables)
    jobs = job_list.read(arguments.file)
    if not jobs:
        print("No jobs to run: the list has only blank lines and comments.")
        return 0
    overruled = (
        not arguments.devices
        and per_job.num_gpus is not None
        and (pool.devices == "cpu" or per_job.num_gpus == 0)
    )
    gpus = scheduler.gpu_pool(None if overruled else pool.devices, per_job.num_gpus)
    folder = arguments.logs or journal.default_folder(arguments.file, jobs)
    with journal.Journal(folder, resume=arguments.resume) as record, _Progress(len(jobs)) as shown:
        shown.say(f"{counted(len(jobs), 'job')}, with logs in {folder}")
        results, stopped_by = scheduler.run(jobs, gpus, record, shown)
    _summarize(results, folder)
    if stopped_by:
        print(f"Stopped by {signal.Signals(stopped_by).name}. Add --resume to run what is left.")
        return 128 + stopped_by
    if any(result.state == "failed" for result in results):
        print("Add --resume to run only the jobs that failed.")
        return 1
    return 0


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))


def _outcome(result: Result) -> str:
    return f"{result.state} ({result.cause})" if result.cause else result.state


class _Progress:
    """A line for each event and, on a terminal, a bar with the running jobs below them."""

    def __init__(self, total: int) -> None:
        self._console = display.console(stderr=True)
        self._total, self._done, self._failed = total, 0, 0
        self._running: dict[int, Result] = {}
        self._explained = False
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._bar = Progress(*columns, TextColumn("{task.description}"), console=self._console)
        self._task = self._bar.add_task("", total=total)
        self._live = Live(console=self._console, get_renderable=self._render, transient=True)

    def __enter__(self) -> "_Progress":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def say(self, text: str, style: str = "") -> None:
        for line in text.split("\n"):
            self._console.print(display.plain(line, style), soft_wrap=True)

    def started(self, result: Result) -> None:
        self._running[result.job.line] = result
        self._explained = False
        if not self._console.is_terminal:
            self.say(f"line {result.job.line} started on {result.where}: {result.job.command}")

    def waiting(self, problem: str) -> None:
        if not self._explained and not self._running:
            self.say(f"Waiting for GPUs. {problem}")
            self._explained = True

    def stopping(self) -> None:
        self.say("Ending the jobs that are running.")

    def finished(self, result: Result) -> None:
        self._running.pop(result.job.line, None)
        self._done += 1
        if result.state == "failed":
            self._failed += 1
        failed = f"{self._failed} failed" if self._failed else ""
        self._bar.update(self._task, completed=self._done, description=failed)
        if result.state != "skipped":
            self.say(
                f"[{self._done}/{self._total}] line {result.job.line} {_outcome(result)} "
                f"after {_duration(result.seconds)}: {result.job.command}",
                _COLOURS[result.state],
            )

    def _render(self) -> RenderableType:
        lines = [
            display.plain(f"{r.where}  {_duration(r.seconds)}  line {r.job.line}: {r.job.command}")
            for r in list(self._running.values())
        ]
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        return Group(self._bar, *lines)


def _summarize(results: Sequence[Result], folder: Path) -> None:
    headings = ("Line", "Result", "Time", "GPUs", "Log", "Command")
    table = display.table(*headings, right=("Line", "Time"), wrap=("Command",))
    for result in results:
        cells = (
            _duration(result.seconds) if result.where else "",
            result.where,
            result.log,
            result.job.command,
        )
        outcome = display.plain(_outcome(result), _COLOURS.get(result.state, "dim"))
        table.add_row(display.plain(result.job.line), outcome, *map(display.plain, cells))
    console = display.console()
    display.show(table, console)
    counts = collections.Counter(result.state for result in results)
    totals = ", ".join(f"{number} {state}" for state, number in counts.items())
    console.print(display.plain(f"{totals}. Logs are in {folder}"), soft_wrap=True)
