"""Read a file of shell commands, one a line."""

import collections
import hashlib
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from tfmulti.errors import RequestError

MAX_FILE_BYTES = 64 * 2**20
MAX_COMMAND_BYTES = 100_000  # Linux takes no argument above 128 KiB

_OWN_GPUS = re.compile(r"""(^|[;&|(]\s*)((export|env|\w+=\S*)\s+)*CUDA_VISIBLE_DEVICES=['"]?\d""")


@dataclass(frozen=True)
class Job:
    line: int
    command: str
    key: str  # the same in every version of the file: the command, and which of its repeats


def read(path: str) -> list[Job]:
    """`-` is standard input."""
    name = "standard input" if path == "-" else path
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read the list of jobs, {name}: {error.strerror}.") from None
    if not content:
        raise RequestError(f"{name} is empty. It should have one shell command on each line.")
    if len(content) > MAX_FILE_BYTES:
        raise RequestError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB. Split the list.")
    try:
        return parse(content.decode("utf-8-sig"), name)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{name}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def parse(text: str, name: str) -> list[Job]:
    jobs = []
    repeats = collections.Counter[str]()
    for line, command in _commands(text):
        if fault := _fault(command):
            raise RequestError(f"{name}, line {line}: {fault}. No job was started.")
        repeats[command] += 1
        key = hashlib.sha256(f"{repeats[command]} {command}".encode()).hexdigest()[:16]
        jobs.append(Job(line, command, key))
    return jobs


def _commands(text: str) -> Iterator[tuple[int, str]]:
    """As in a shell, a backslash at the end of a line continues the command."""
    first, parts = 0, list[str]()
    # Not `splitlines`, which also breaks at characters that a command may hold.
    for number, line in enumerate([*re.split(r"\r\n|\r|\n", text), ""], start=1):
        line = line.rstrip()
        if not parts:
            first, line = number, line.lstrip("\ufeff").lstrip()  # joined files have several marks
            if line.startswith("#"):
                continue
        continues = (len(line) - len(line.rstrip("\\"))) % 2
        parts.append(line[:-1] if continues else line)
        if not continues:
            if command := "".join(parts).strip():
                yield first, command
            parts = []


def _fault(command: str) -> str:
    if "\0" in command:
        return "it has a NUL character, as UTF-16 and binary files do. Save it as UTF-8 text"
    if len(command.encode()) > MAX_COMMAND_BYTES:
        return f"the command is over {MAX_COMMAND_BYTES:,} bytes long. Put it in a script"
    if "&" in command and _last_token(command) == "&":
        return "with `&` at its end the job would give up its GPUs at once. Remove the `&`"
    if _OWN_GPUS.search(command):
        return "it sets CUDA_VISIBLE_DEVICES, so it would run on another job's GPU. Remove that"
    return ""


def _last_token(command: str) -> str:
    if "\\&" in command:  # shlex would take an escaped ampersand for the shell's
        return ""
    try:
        return ["", *shlex.shlex(command, punctuation_chars=True)][-1]
    except ValueError:  # the shell will say what is wrong with the quotes
        return ""
