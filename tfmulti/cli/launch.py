"""`tfmulti launch`."""

import argparse
import os
import sys

from tfmulti import settings, values
from tfmulti.cli import options
from tfmulti.cli.run import add_cards, exit_code
from tfmulti.errors import RequestError
from tfmulti.jobs import launch

MAX_WORKERS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --workers N [--max_restarts K] [options] script.py [ARGUMENTS...]"
    parser.add_argument(
        "--workers", type=int, required=True, metavar="N", help="how many processes"
    )
    parser.add_argument(
        "--max_restarts",
        "--max-restarts",
        type=int,
        default=0,
        metavar="K",
        help="how often to start all workers again after a failure: 0 by default",
    )
    parser.add_argument(
        *options.spellings("grace_period"),
        type=options.checked(values.seconds),
        default=launch.GRACE_PERIOD,
        metavar="SECONDS",
        help="how long the workers get for their backup after SIGTERM or SIGUSR1: "
        f"{launch.GRACE_PERIOD:g} s by default",
    )
    add_cards(parser, "how many cards over all workers: every free one by default")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python file and its arguments")


def run(arguments: argparse.Namespace) -> int:
    script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not 1 <= arguments.workers <= MAX_WORKERS:
        raise RequestError(f"--workers is {arguments.workers}, and takes 1 to {MAX_WORKERS}.")
    if arguments.max_restarts < 0:
        raise RequestError(f"--max_restarts is {arguments.max_restarts}, and takes 0 or more.")
    if not script or not (script[0] == "-m" or os.path.exists(script[0])):
        problem = f"There is no file {script[0]!r}" if script else "No script to run"
        raise RequestError(
            f"{problem}. Name the script without `python`, as in: "
            f"tfmulti launch --workers {arguments.workers} train.py --epochs 3"
        )
    flags = {name: getattr(arguments, name) for name in ("devices", "num_gpus")}
    variables = {name: os.environ.get(f"TFMULTI_{name.upper()}") for name in (*flags, "wait")}
    chosen = settings.combine({}, flags, variables)
    command = [sys.executable, *script]
    return exit_code(
        launch.run(
            command, arguments.workers, arguments.max_restarts, chosen, arguments.grace_period
        )
    )
