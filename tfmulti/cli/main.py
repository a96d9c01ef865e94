"""The `tfmulti` command.

Each command is the module of its name in this package, with `add_arguments(parser)` and
`run(arguments) -> int`, and maybe `prepare(argv)` to rewrite its words before they are parsed. Only
the one that is asked for is imported.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import tfmulti

COMMANDS = {
    "devices": "List the GPUs: memory, load, who holds them, and TensorFlow's numbers.",
    "doctor": "Check the driver, CUDA, TensorFlow and Keras, and compute on each device.",
    "test": "Check that all GPUs give one GPU's results, and measure how they scale.",
    "bench": "Measure a script's training on 1, 2, ... N devices, and say how many to use.",
    "run": "Claim GPUs and run a command on them.",
    "queue": "Run a file of commands, each on its own GPUs as they come free.",
    "launch": "Run an unedited script on every free GPU, or as several workers on this machine.",
}


def main() -> NoReturn:
    sys.exit(dispatch(sys.argv[1:]))


def dispatch(argv: Sequence[str]) -> int:
    """Run one command and return its exit code."""
    parser = argparse.ArgumentParser(prog="tfmulti", description=tfmulti.__doc__)
    parser.add_argument("--version", action="version", version=f"tfmulti {tfmulti.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:
            module = importlib.import_module(f"tfmulti.cli.{name}")
            module.add_arguments(command)
            if hasattr(module, "prepare"):
                argv = [name, *module.prepare(argv[1:])]
            command.set_defaults(handler=module.run)
    arguments = parser.parse_args(argv)
    if "handler" not in arguments:
        parser.print_help(sys.stderr)
        return 2
    try:
        status = int(arguments.handler(arguments))
        if sys.stdout:  # which is None if the caller has closed it
            sys.stdout.flush()
        return status
    except tfmulti.Error as error:
        print(f"tfmulti: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `tfmulti devices | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
