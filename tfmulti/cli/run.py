"""`tfmulti run`."""

import argparse
import os
import signal

from tfmulti.cli import options
from tfmulti.config import settings, values
from tfmulti.errors import RequestError
from tfmulti.jobs import single_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--num_gpus N | --devices LIST] [--wait [SECONDS]] -- COMMAND..."
    add_gpus(parser, "how many free GPUs: 1 by default, -1 for all")
    parser.add_argument(
        "--wait", nargs="?", const=True, metavar="SECONDS", help="wait for the GPUs to come free"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="any program and its arguments")


def add_gpus(parser: argparse.ArgumentParser, count: str) -> None:
    """The two ways to choose GPUs. `count` is the help for the first."""
    parser.add_argument(*options.spellings("num_gpus"), metavar="N", help=count)
    parser.add_argument("--devices", metavar="LIST", help="which GPUs, such as 0,2 or 1-3")


def run(arguments: argparse.Namespace) -> int:
    command = options.command(arguments.command)
    if isinstance(arguments.wait, str) and "--" not in arguments.command:
        try:
            values.patience(arguments.wait)
        except ValueError:
            raise RequestError(
                f"Put `--` before the command: tfmulti run --wait -- {arguments.wait} ..."
            ) from None
    if not command:
        raise RequestError("No command to run. Type, for example: tfmulti run -- python train.py")
    if "--" in command and arguments.devices and command[0][:1].isdigit():
        raise RequestError("A list of devices that has spaces needs quotes: --devices '0, 2'.")
    flags = {name: getattr(arguments, name) for name in ("devices", "num_gpus", "wait")}
    variables = {name: os.environ.get(f"TFMULTI_{name.upper()}") for name in ("devices", "wait")}
    return exit_code(single_job.run(command, settings.combine({}, flags, variables)))


def exit_code(status: int) -> int:
    """What a shell would report for a command that ended with `Popen`'s `status`."""
    if status == -signal.SIGINT:  # a shell's loop stops only if its command dies of the signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status if status >= 0 else 128 - status
