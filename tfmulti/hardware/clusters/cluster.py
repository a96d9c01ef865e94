"""Which processes train together: from `worker_hosts`, else `TF_CONFIG`, Open MPI or Slurm."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import UnionType
from typing import Any

from tfmulti.config import device_lists, values
from tfmulti.config import settings as settings_module
from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware.clusters import mpi, slurm, torchrun

_TRAINING = ("chief", "master", "worker")  # in the order that they are numbered
_SCHEDULED = ("CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Cluster:
    """Two or more workers. The first is the chief."""

    addresses: tuple[str, ...]
    worker: int
    source: str
    sharers: tuple[int, int] = (0, 1)  # this worker's place among those shown the same GPUs
    allowed: tuple[str, ...] = field(default=(), compare=False)  # further hosts that may connect
    keys: tuple[bytes, ...] = field(default=(), compare=False, repr=False)  # agreed over MPI

    @property
    def hosts(self) -> list[str]:
        """The workers' names or IP addresses, each once."""
        return list(
            dict.fromkeys(address.rpartition(":")[0].strip("[]") for address in self.addresses)
        )

    @property
    def port(self) -> int:
        """Where this worker listens."""
        return int(self.addresses[self.worker].rpartition(":")[2])


@dataclass
class Membership:
    """This process's place in a cluster. Once it has one, it keeps it until it ends."""

    cluster: Cluster | None = None  # set by the first scope that connects to other workers
    rendezvous: mpi.Rendezvous = field(default_factory=mpi.Rendezvous)


membership = Membership()


def is_chief() -> bool:
    """Whether this is the process that shows progress and writes files.

    True for worker 0, and in a job of one process. It can be asked before the scope opens.

    Example:
        >>> import tfmulti
        >>> if tfmulti.is_chief():
        ...     print("This line appears once, however many workers there are.")
        This line appears once, however many workers there are.
    """
    if membership.cluster:
        return membership.cluster.worker == 0
    settings = settings_module.resolve()
    if _source(settings, os.environ) == "mpirun":  # finding the addresses would need all ranks
        return mpi.place(os.environ)[0] == 0
    cluster = find(settings, os.environ)
    return cluster is None or cluster.worker == 0


def is_worker() -> bool:
    """Whether this process is one of several workers, whether or not it has met the others."""
    settings = settings_module.resolve()
    if _source(settings, os.environ) == "mpirun":
        return mpi.place(os.environ)[1] > 1
    return find(settings, os.environ) is not None


def find(settings: Settings, environment: Mapping[str, str]) -> Cluster | None:
    """The cluster that this process is a worker of, or None if it trains alone."""
    source, cluster = _source(settings, environment), None
    if source == "--worker_hosts":
        hosts, index, sharers = settings.worker_hosts, settings.task_index, (0, 1)
        if index is None and mpi.is_rank(environment) and not torchrun.has_siblings(environment):
            index = mpi.place(environment)[0]
        elif index is None and torchrun.is_rank(environment):
            index, sharers = torchrun.rank(environment, len(hosts)), torchrun.sharers(environment)
        cluster = replace(_from_flags(hosts, index), sharers=sharers)
    elif source == "TF_CONFIG":
        cluster = _from_config(_parsed(environment["TF_CONFIG"]))
    elif source == "mpirun":
        cluster = _from_mpi(environment, settings.peer_timeout)
    elif source == "Slurm":
        cluster = Cluster(*slurm.workers(environment), "Slurm", slurm.sharers(environment))
    return cluster if cluster and len(cluster.addresses) > 1 else None


def _source(settings: Settings, environment: Mapping[str, str]) -> str | None:
    if settings.distribution_strategy not in (None, "multi_worker_mirrored"):
        return None
    if settings.worker_hosts:
        return "--worker_hosts"
    if _parsed(environment.get("TF_CONFIG", "")):
        return "TF_CONFIG"
    if torchrun.has_siblings(environment):
        raise torchrun.refusal(environment)
    if mpi.is_rank(environment):  # inside a Slurm job, the step is that of mpirun's own daemons
        return "mpirun"
    if slurm.is_step(environment):
        return "Slurm"
    if torchrun.is_rank(environment):
        raise torchrun.refusal(environment)
    if settings.task_index:
        raise RequestError(
            f"--task_index={settings.task_index} needs the list that it counts in. "
            "Pass --worker_hosts=a:2222,b:2222 as well."
        )
    return None


def is_unknown_rank(settings: Settings, environment: Mapping[str, str]) -> bool:
    """Whether MPICH's or Intel's `mpiexec` started several ranks, which each train alone."""
    is_free = settings.distribution_strategy in (None, "multi_worker_mirrored")
    several = environment.get("PMI_SIZE", "").strip() not in ("", "1")
    return is_free and several and _source(settings, environment) is None


def alone(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables for a child that must not join this process's cluster."""
    naming = ("TF_CONFIG", "TFMULTI_WORKER_HOSTS", "TFMULTI_TASK_INDEX", "SLURM_STEP_NUM_TASKS")
    dropped = {*naming, mpi.SIZE, torchrun.SIZE, "PMI_SIZE"}
    return {name: value for name, value in environment.items() if name not in dropped}


def with_given_gpus(
    cluster: Cluster, settings: Settings, gpus: int, environment: Mapping[str, str]
) -> Settings:
    """Ask for this worker's part of the `gpus` that a scheduler shows it, whatever their load."""
    place, sharers = cluster.sharers
    is_slurm = cluster.source == "Slurm"
    given = is_slurm or sharers > 1 or any(name in environment for name in _SCHEDULED)
    chosen = (settings.devices, settings.num_gpus, settings.max_gpus, settings.virtual_devices)
    if not given or not gpus or any(choice is not None for choice in chosen):
        return settings
    asked = None
    if is_slurm:
        slurm.check_shown(gpus, environment)
        asked = slurm.gpus_per_task(environment)
    if sharers == 1 or gpus in (1, asked):
        return replace(settings, devices="all")
    each = asked if asked and asked * sharers <= gpus else gpus // sharers
    if each != asked and gpus % sharers:
        raise RequestError(
            f"{sharers} workers on this host cannot share its {gpus} GPUs evenly. "
            + how_to_divide(cluster)
        )
    return replace(settings, devices=device_lists.parse([place * each + i for i in range(each)]))


def how_to_divide(cluster: Cluster) -> str:
    """What to type so that each worker has GPUs of its own."""
    if cluster.source == "Slurm":  # with binding, cgroups can keep NCCL from the other tasks' GPUs
        return (
            "Pass srun --ntasks-per-node=1 for one worker with all of a node's GPUs, or "
            "--gpus-per-task=1 --gpu-bind=none for one worker with each."
        )
    if cluster.source == "mpirun":
        return (
            "Pass mpirun --map-by ppr:1:node for one worker with all of a host's GPUs, or start "
            "as many ranks on a host as it has GPUs."
        )
    return (
        "Start one worker on each host, or give each its own CUDA_VISIBLE_DEVICES, as "
        "`tfmulti launch` does."
    )


def _from_mpi(environment: Mapping[str, str], timeout: float) -> Cluster | None:
    rank, count = mpi.place(environment)
    if count == 1:
        return None
    ranks = membership.rendezvous.ranks(environment, timeout)
    sharers, keys = mpi.sharers(ranks, rank), membership.rendezvous.keys
    return Cluster(mpi.addresses(ranks), rank, "mpirun", sharers, mpi.sources(ranks), keys)


def _from_flags(hosts: tuple[str, ...], index: int | None) -> Cluster:
    if (index is None and len(hosts) > 1) or (index or 0) >= len(hosts):
        state = "is missing" if index is None else f"is {index}"
        raise RequestError(
            f"--worker_hosts lists {len(hosts)} workers, and --task_index {state}. "
            f"Pass each worker its own --task_index, from 0 to {len(hosts) - 1}."
        )
    return Cluster(hosts, index or 0, "--worker_hosts")


def _malformed(field: str, problem: str) -> RequestError:
    return RequestError(f"Cannot use TF_CONFIG: {field} {problem}. It looks like\n  {_EXAMPLE}")


def _field(owner: Mapping[str, object], path: str, kind: type | UnionType, takes: str) -> Any:
    name = path.rpartition(".")[2]
    if name not in owner:
        raise _malformed(path, "is missing")
    if not isinstance(owner[name], kind):
        raise _malformed(path, f"is {json.dumps(owner[name])}, and takes {takes}")
    return owner[name]


def _parsed(text: str) -> Mapping[str, object]:
    """The variable's object, or an empty one if it says nothing of a cluster."""
    try:
        config = json.loads(text.strip() or "{}")
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise _malformed("its text", f"is not JSON ({error}), near: {near}") from None
    if not isinstance(config, dict):
        raise _malformed("its text", "is not a JSON object")
    return {} if set(config) <= {"environment", "job"} else config


def _from_config(config: Mapping[str, object]) -> Cluster | None:
    jobs = _field(config, "cluster", dict, "an object")
    if not jobs and not config.get("task"):
        return None
    task = _field(config, "task", dict, "an object")
    kind = _field(task, "task.type", str, "a name").lower()
    if kind == "evaluator":  # reads the checkpoints in a process of its own
        return None
    lists = {}
    for name in jobs:
        listed = _field(jobs, f"cluster.{name}", list | dict, "a list of host:port")
        if isinstance(listed, dict):
            listed = [listed.get(str(index)) for index in range(len(listed))]
        for index, address in enumerate(listed):
            try:
                [listed[index]] = values.hosts(address)
            except ValueError:
                problem = f"is {json.dumps(address)}, and takes host:port"
                raise _malformed(f"cluster.{name}[{index}]", problem) from None
        if listed and name.lower() not in (*_TRAINING, "evaluator"):
            problem = "is not chief, master, worker or evaluator"
            if name.lower() == "ps":
                problem = "lists parameter servers, which would have no work. Make them workers"
            raise _malformed(f"cluster.{name}", problem)
        lists[name.lower()] = listed
    if len(lists.get("chief", []) + lists.get("master", [])) > 1:
        raise _malformed("cluster.chief", "and cluster.master may list one address between them")
    if not lists.get(kind):
        raise _malformed("task.type", f'is "{kind}", and cluster lists no such task')
    own = lists[kind]
    given = _field({"index": 0, **task} if len(own) == 1 else task, "task.index", object, "")
    try:
        index = values.integer(0, len(own) - 1, "")(given)
    except ValueError:
        problem = f"is {json.dumps(given)}, and cluster.{kind} counts from 0 to {len(own) - 1}"
        raise _malformed("task.index", problem) from None
    addresses = tuple(address for name in _TRAINING for address in lists.get(name, ()))
    if twice := next((address for address in addresses if addresses.count(address) > 1), None):
        raise _malformed("cluster", f"lists {twice} twice")
    return Cluster(addresses, addresses.index(own[index]), "TF_CONFIG")
