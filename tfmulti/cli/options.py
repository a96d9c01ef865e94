"""The options that several commands share."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from tfmulti.config import settings, values

Value = TypeVar("Value")

_DEVICES = {
    "devices": ("LIST", "which GPUs, such as 0,2 or 1-3, or cpu"),
    "num_gpus": ("N", "how many free GPUs: -1 for all"),
    "virtual_devices": ("N", "cut the one GPU, or the CPU, into N logical devices"),
}


def checked(read: Callable[[str], Value]) -> Callable[[str], Value]:
    """An argparse type that shows the reader's own message."""

    def convert(text: str) -> Value:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"cannot use {text!r}: {error}") from None

    return convert


def spellings(name: str) -> list[str]:
    return list(dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")))


def command(words: list[str]) -> list[str]:
    """What argparse has left over, without the `--` that may stand before it."""
    return words[1:] if words[:1] == ["--"] else words


def add_probing(parser: argparse.ArgumentParser, *, timeout: float) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    for name, (metavar, summary) in _DEVICES.items():
        parser.add_argument(*spellings(name), metavar=metavar, help=summary)
    parser.add_argument(
        "--timeout",
        type=checked(values.seconds),
        default=timeout,
        metavar="SECONDS",
        help="give up on a process that makes no progress for this long (default %(default)s)",
    )


def devices(arguments: argparse.Namespace) -> dict[str, object]:
    """The choice of devices that was typed, once it is known to be readable."""
    given = {name: value for name in _DEVICES if (value := getattr(arguments, name))}
    settings.combine({}, given, {})
    return given
