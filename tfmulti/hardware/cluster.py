"""Which processes train together: from `worker_hosts`, else `TF_CONFIG`, else Slurm."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tfmulti import device_lists, values
from tfmulti import settings as settings_module
from tfmulti.errors import RequestError
from tfmulti.hardware import slurm
from tfmulti.settings import Settings

_TRAINING = ("chief", "master", "worker")  # in the order that they are numbered
_SCHEDULED = ("CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Cluster:
    """Two or more workers. The first is the chief."""

    addresses: tuple[str, ...]
    worker: int
    source: str
    sharers: tuple[int, int] = (0, 1)  # this worker's place among those shown the same cards


joined: Cluster | None = None  # set by the scope that connects this process, for good


def is_chief() -> bool:
    """Whether this is the process that shows progress and writes files.

    True for worker 0, and in a job of one process. It can be asked before the scope opens.
    """
    cluster = joined or find(settings_module.resolve(), os.environ)
    return cluster is None or cluster.worker == 0


def find(settings: Settings, environment: Mapping[str, str]) -> Cluster | None:
    """The cluster that this process is a worker of, or None if it trains alone."""
    if settings.distribution_strategy not in (None, "multi_worker_mirrored"):
        return None
    cluster = None
    if settings.worker_hosts:
        cluster = _from_flags(settings.worker_hosts, settings.task_index)
    elif config := _parsed(environment.get("TF_CONFIG", "")):
        cluster = _from_config(config)
    elif slurm.is_step(environment):
        cluster = Cluster(*slurm.workers(environment), "Slurm", slurm.sharers(environment))
    elif settings.task_index:
        raise RequestError(
            f"--task_index={settings.task_index} needs the list that it counts in. "
            "Pass --worker_hosts=a:2222,b:2222 as well."
        )
    return cluster if cluster and len(cluster.addresses) > 1 else None


def alone(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables for a child that must not join this process's cluster."""
    naming = ("TF_CONFIG", "TFMULTI_WORKER_HOSTS", "TFMULTI_TASK_INDEX", "SLURM_STEP_NUM_TASKS")
    return {name: value for name, value in environment.items() if name not in naming}


def with_given_cards(
    cluster: Cluster, settings: Settings, cards: int, environment: Mapping[str, str]
) -> Settings:
    """Ask for this worker's part of the `cards` that a scheduler shows it, whatever their load."""
    given = cluster.source == "Slurm" or any(name in environment for name in _SCHEDULED)
    chosen = (settings.devices, settings.num_gpus, settings.max_gpus, settings.virtual_devices)
    if not given or not cards or any(each is not None for each in chosen):
        return settings
    place, sharers = cluster.sharers
    if sharers == 1 or cards == 1:
        return replace(settings, devices="all")
    if cards % sharers:
        raise RequestError(
            f"{sharers} tasks on this node cannot share its {cards} GPUs evenly. "
            "Pass srun --ntasks-per-node=1, or --gpus-per-task."
        )
    each = cards // sharers
    return replace(settings, devices=device_lists.parse([place * each + i for i in range(each)]))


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


def _field(owner: dict[str, Any], path: str, kind: Any, takes: str) -> Any:
    name = path.rpartition(".")[2]
    if name not in owner:
        raise _malformed(path, "is missing")
    if not isinstance(owner[name], kind):
        raise _malformed(path, f"is {json.dumps(owner[name])}, and takes {takes}")
    return owner[name]


def _parsed(text: str) -> dict[str, Any]:
    """The variable's object, or an empty one if it says nothing of a cluster."""
    try:
        config = json.loads(text.strip() or "{}")
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        raise _malformed("its text", f"is not JSON ({error}), near: {near}") from None
    if not isinstance(config, dict):
        raise _malformed("its text", "is not a JSON object")
    return {} if set(config) <= {"environment", "job"} else config


def _from_config(config: dict[str, Any]) -> Cluster | None:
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
    if twice := next((each for each in addresses if addresses.count(each) > 1), None):
        raise _malformed("cluster", f"lists {twice} twice")
    return Cluster(addresses, addresses.index(own[index]), "TF_CONFIG")
