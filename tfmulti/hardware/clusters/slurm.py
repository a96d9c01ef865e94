"""The workers of an `srun` step, read from Slurm's variables."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from tfmulti.errors import RequestError

Value = TypeVar("Value")

# Below Linux's range for outgoing connections. Steps that share a node get different blocks.
_FIRST_PORT, _BLOCKS, _BLOCK = 20000, 750, 16
# As in gres/gpu=2, gres:gpu:2 and gres/gpu:a100=2, by Slurm's release.
_TRES_COUNT = re.compile(r"gres[/:]gpu(?::[^,:=]+)??[:=](\d+)(?:,|$)")
_TRES_BINDING = re.compile(r"(?:^|\+)(?:gres[/:])?gpu:([^+]*)")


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
    """This task's place among those that are shown the same GPUs, and how many they are."""
    binding = _binding(environment)
    # --gpus-per-task implies a binding, unless one is given.
    if "none" not in binding and (binding or gpus_per_task(environment)):
        return 0, 1
    tasks = task_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
    return int(environment["SLURM_LOCALID"]), tasks[int(environment["SLURM_NODEID"])]


def check_shown(gpus: int, environment: Mapping[str, str]) -> None:
    """With --gpu-bind=none Slurm 22.05 names no GPUs, and only cgroups hide other jobs'."""
    given = environment.get("SLURM_GPUS_ON_NODE", "")
    is_open = "none" in _binding(environment) and "CUDA_VISIBLE_DEVICES" not in environment
    if is_open and given.isdecimal() and int(given) < gpus:
        raise RequestError(
            f"Slurm gave this step {given} of the node's {gpus} GPUs, and with --gpu-bind=none it "
            f"does not say which. Pass --gpus-per-node={given} in the place of --gpus-per-task "
            "and --gpu-bind."
        )


def _binding(environment: Mapping[str, str]) -> str:
    """The first variable tells of this step. The others may be left from `sbatch`."""
    for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND"):
        if found := _TRES_BINDING.search(environment.get(name, "")):
            return found[1]
    return environment.get("SLURM_GPU_BIND", "")


def gpus_per_task(environment: Mapping[str, str]) -> int | None:
    """What --gpus-per-task asked for, over all types of GPU."""
    counts = re.findall(r"(?:^|[:,])(\d+)(?=,|$)", environment.get("SLURM_GPUS_PER_TASK", ""))
    counts = counts or _TRES_COUNT.findall(environment.get("SLURM_TRES_PER_TASK", ""))
    return sum(map(int, counts)) or None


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
