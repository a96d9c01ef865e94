"""The workers of an `srun` step, read from Slurm's variables."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from tfmulti.errors import RequestError

Value = TypeVar("Value")

# Below Linux's range for outgoing connections. Steps that share a node get different blocks.
_FIRST_PORT, _BLOCKS, _BLOCK = 20000, 750, 16
# With any of these, Slurm shows each task its own cards.
_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")


def is_step(environment: Mapping[str, str]) -> bool:
    """Whether `srun` started several tasks. A batch script has no step variables."""
    return environment.get("SLURM_STEP_NUM_TASKS", "").strip() not in ("", "1")


def workers(environment: Mapping[str, str]) -> tuple[tuple[str, ...], int]:
    """Every task's address, node by node, and this task's place among them."""
    nodes = _read(environment, "SLURM_STEP_NODELIST", hostnames)
    tasks = _read(environment, "SLURM_STEP_TASKS_PER_NODE", task_counts)
    # SLURM_PROCID would need the step's distribution, which no variable gives in full.
    node, local = (_read(environment, name, int) for name in ("SLURM_NODEID", "SLURM_LOCALID"))
    if len(nodes) != len(tasks) or not 0 <= node < len(nodes) or not 0 <= local < tasks[node]:
        raise RequestError(
            f"Slurm's variables contradict each other: SLURM_STEP_NODELIST has {len(nodes)} nodes "
            f"and SLURM_STEP_TASKS_PER_NODE {tasks}, with SLURM_NODEID={node} and "
            f"SLURM_LOCALID={local}. Pass --worker_hosts and --task_index instead."
        )
    job, step = (_read(environment, name, int) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    first = _FIRST_PORT + (job * 7 + step) % _BLOCKS * _BLOCK
    addresses = (f"{n}:{first + i}" for n, k in zip(nodes, tasks, strict=True) for i in range(k))
    return tuple(addresses), sum(tasks[:node]) + local


def sharers(environment: Mapping[str, str]) -> tuple[int, int]:
    """This task's place among those that are shown the same cards, and how many they are."""
    for name in _BINDINGS:
        value = environment.get(name, "")
        if value and "none" not in value and ("GPU" in name or "gpu" in value):
            return 0, 1
    tasks = task_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
    return int(environment["SLURM_LOCALID"]), tasks[int(environment["SLURM_NODEID"])]


def hostnames(text: str) -> list[str]:
    """Expand a list such as `gpu[08-10,12],rack[1-2]n[1-2]`."""
    names: list[str] = []
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,])+", text):
        pieces = re.split(r"\[([^\]]*)\]", entry)
        if re.search(r"[\[\]]", "".join(pieces)):
            raise ValueError(entry)
        choices = [_numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
        names += map("".join, itertools.product(*choices))
    return names


def task_counts(text: str) -> list[int]:
    """Expand a list such as `2(x3),1`."""
    counts = []
    for entry in text.split(","):
        count, _, times = entry.removesuffix(")").partition("(x")
        counts += [int(count)] * int(times or 1)
    return counts


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for entry in ranges.split(","):
        low, _, high = entry.partition("-")
        numbers += [str(n).zfill(len(low)) for n in range(int(low), int(high or low) + 1)]
    return numbers


def _read(environment: Mapping[str, str], name: str, read: Callable[[str], Value]) -> Value:
    try:
        return read(environment[name])
    except (KeyError, ValueError):
        state = f"is {environment[name]!r}" if name in environment else "is not set"
        raise RequestError(
            f"This looks like a task of srun, but {name} {state}. Pass --worker_hosts and "
            "--task_index, or --distribution_strategy=mirrored for tasks that train alone."
        ) from None
