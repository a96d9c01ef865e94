"""`tfmulti bench`."""

import argparse
import json
import math
from pathlib import Path

from rich import progress

from tfmulti.cli import display, options
from tfmulti.config import device_lists, values
from tfmulti.diagnosis.bench import plot, runs
from tfmulti.errors import RequestError
from tfmulti.log import logger

_count = values.integer(1, math.inf, "a whole number from 1 up")


def _sizes(text: str) -> list[int]:
    return sorted({_count(word) for word in device_lists.words(text) or [text]})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] script.py [ARGS...]"
    options.add_probing(parser, timeout=600)
    parser.add_argument(
        "--plot", type=lambda name: Path(name).expanduser(), metavar="FILE", help="a .png or .svg"
    )
    parser.add_argument(
        *options.spellings("batch_sizes"),
        type=options.checked(_sizes),
        default=(),
        metavar="LIST",
        help="global batch sizes (default: the script's, and 2 and 4 times that)",
    )
    parser.add_argument(
        "--steps",
        type=options.checked(_count),
        default=10,
        metavar="N",
        help="the fewest steps in a timed window (default 10)",
    )
    parser.add_argument(
        "--repeats",
        type=options.checked(values.integer(2, math.inf, "2 or more, so that there is a spread")),
        default=3,
        metavar="N",
        help="timed windows for each measurement (default 3)",
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    argv = options.command(arguments.script)
    if not argv:
        raise RequestError("No script to measure. Type, for example: tfmulti bench train.py")
    for word in argv[1:]:
        if (name := word.partition("=")[0]) in ("--json", "--plot", "--batch_sizes"):
            logger.warning("%s goes to the script. For bench, put it before the script.", name)
    if arguments.plot:
        plot.check(arguments.plot)
    request = runs.BenchRequest(
        argv,
        options.devices(arguments),
        arguments.batch_sizes,
        arguments.steps,
        arguments.repeats,
        arguments.timeout,
    )
    console = display.console(stderr=True)
    columns = ("{task.description}", progress.BarColumn(), progress.MofNCompleteColumn())
    with progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=console, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=None)

        def show(done: int, total: int | None, what: str) -> None:
            if not console.is_terminal and what != bar.tasks[0].description:
                logger.info("Measuring on %s.", what)
            bar.update(task, completed=done, total=total, description=what)

        scaling = runs.run(request, show)
    print(json.dumps(scaling.record(), indent=2) if arguments.json else scaling)
    if arguments.plot:
        plot.draw(scaling, arguments.plot)
    # Counts at which the script failed outright leave the question open.
    return int(bool({s.devices for s in scaling.skipped} - {p.devices for p in scaling.points}))
