"""`tfmulti launch`."""

import argparse
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from tfmulti.cli import options
from tfmulti.cli.run import add_gpus, exit_code
from tfmulti.config import settings, values
from tfmulti.config.options import OPTIONS
from tfmulti.errors import RequestError
from tfmulti.hardware import reservation, survey
from tfmulti.jobs import handover, launch
from tfmulti.runtime import common_seed, launched

MAX_WORKERS = 256

_CHOOSING = ("devices", "num_gpus", "wait")
_SETTINGS = [option for option in OPTIONS if option.help]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] script.py [ARGUMENTS...]"
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python file and its arguments")
    add_gpus(parser, "how many GPUs, over all workers: every free one by default")
    group = parser.add_argument_group("the settings of tfmulti.scope()")
    for option in _SETTINGS:
        if option.name in ("devices", "num_gpus"):
            continue
        optional = {"nargs": "?", "const": "true"} if option.switch else {}
        names = options.spellings(option.name)
        group.add_argument(*names, metavar="VALUE", help=option.help, **optional)  # type: ignore[arg-type]
        if option.switch:
            negations = (f"--no{option.name}", f"--no-{option.name.replace('_', '-')}")
            group.add_argument(
                *negations,
                action="store_const",
                const="false",
                dest=option.name,
                help=argparse.SUPPRESS,
            )
    group = parser.add_argument_group("several processes")
    group.add_argument("--workers", type=int, metavar="N", help="how many processes")
    group.add_argument(
        "--init",
        action="store_true",
        help="call tfmulti.init() in each worker, for a script that never names tfmulti",
    )
    group.add_argument(
        *options.spellings("max_restarts"),
        type=int,
        default=0,
        metavar="K",
        help="how often to start all workers again after a failure: 0 by default",
    )
    group.add_argument(
        *options.spellings("grace_period"),
        type=options.checked(values.seconds),
        default=launch.GRACE_PERIOD,
        metavar="SECONDS",
        help="how long the workers get for their backup after SIGTERM or SIGUSR1: "
        f"{launch.GRACE_PERIOD:g} s by default",
    )


def prepare(argv: Sequence[str]) -> list[str]:
    """Spell out what argparse would misread: `--wait train.py`, and `-m package.train`."""
    switches = {
        name for option in _SETTINGS if option.switch for name in options.spellings(option.name)
    }
    words, place = list(argv), 0
    while place < len(words) and words[place].startswith("--") and words[place] != "--":
        word, following = words[place], "".join(words[place + 1 : place + 2])
        if word in switches and not _is_switch_value(following):
            words[place] = word = f"{word}=true"
        is_alone = "=" in word or word == "--init" or word.startswith("--no")
        place += 1 if is_alone else 2
    if words[place : place + 1] == ["-m"]:
        words.insert(place, "--")
    return words


def _is_switch_value(word: str) -> bool:
    try:
        values.patience(word)
    except ValueError:
        return word.lower() == "auto"
    return True


def run(arguments: argparse.Namespace) -> int:
    script = options.command(arguments.script)
    _check(arguments, script)
    flags = {option.name: getattr(arguments, option.name) for option in _SETTINGS}
    variables = {option.name: os.environ.get(option.variable) for option in _SETTINGS}
    settings.combine({}, flags, {})  # a mistake shows now, and not once the script has loaded
    for option in _SETTINGS:
        if flags[option.name] is not None and option.name not in ("devices", "num_gpus"):
            os.environ[option.variable] = flags[option.name]
    command = [sys.executable, *script]
    if arguments.workers is None:
        chosen = settings.combine({}, flags, variables)
        _become(command, chosen if any(flags[name] for name in _CHOOSING) else None)
    chosen = settings.combine({}, _choosing(flags), _choosing(variables))
    os.environ.update(common_seed.environment(os.environ))
    os.environ.update(launched.environment(os.environ, init=arguments.init))
    restarts, grace = arguments.max_restarts, arguments.grace_period
    return exit_code(launch.run(command, arguments.workers, restarts, chosen, grace))


def _choosing(given: Mapping[str, object]) -> dict[str, object]:
    return {name: given[name] for name in _CHOOSING}


def _check(arguments: argparse.Namespace, script: Sequence[str]) -> None:
    workers = arguments.workers
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise RequestError(f"--workers is {workers}, and takes 1 to {MAX_WORKERS}.")
    if arguments.max_restarts < 0:
        raise RequestError(f"--max_restarts is {arguments.max_restarts}, and takes 0 or more.")
    if arguments.max_restarts and workers is None:
        raise RequestError("--max_restarts restarts workers. Add --workers 1 --init for one.")
    if arguments.allowed_hosts is not None and workers is not None:
        raise RequestError(
            "--allowed_hosts cannot be used with --workers, whose workers admit only this machine. "
            "Leave it out, or start the worker of each machine with --worker_hosts. Where ports "
            "cannot be guarded, as outside Linux, set TFMULTI_ALLOWED_HOSTS=all."
        )
    if not script or not (script[0] == "-m" or os.path.exists(script[0])):
        problem = f"There is no file {script[0]!r}" if script else "No script to run"
        raise RequestError(
            f"{problem}. Name the script without `python`, as in: "
            f"tfmulti launch {f'--workers {workers} ' if workers else ''}train.py --epochs 3"
        )


def _become(command: Sequence[str], chosen: settings.Settings | None) -> NoReturn:
    """Turn this process into the script's, so that nothing stands between it and its caller.

    GPUs that were asked for are claimed now. Otherwise the script may yet choose its own.
    """
    environment = dict(os.environ)
    if chosen:
        held = reservation.reserve(chosen, survey.survey, shlex.join(command), handover.as_flag)
        held.warn()
        given = handover.popen_options(held)
        environment = given["env"] | ({} if held.plan.gpus else {"TFMULTI_DEVICES": "cpu"})
        for lock in given["pass_fds"]:
            os.set_inheritable(lock, True)
    os.execve(command[0], list(command), launched.environment(environment))
