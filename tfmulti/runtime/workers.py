"""Connect this process to the other workers of its cluster."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence

import tensorflow as tf

from tfmulti.compat import workers as compat
from tfmulti.compat.devices import runtime_started
from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware.clusters import cluster as clusters
from tfmulti.hardware.clusters.cluster import Cluster
from tfmulti.log import counted, logger
from tfmulti.multiworker import peers
from tfmulti.multiworker.gate import cannot_listen
from tfmulti.runtime.placement import Placement


def discover(settings: Settings) -> tuple[Cluster | None, Settings]:
    """This scope's cluster if it has one, and the settings with the GPUs that it was given."""
    cluster = clusters.find(settings, os.environ)
    if cluster is None:
        if clusters.is_unknown_rank(settings, os.environ):
            logger.warning(
                "This is one of several ranks of an MPI other than Open MPI, so it trains alone "
                "and writes files as the chief. To train together, give each rank "
                "TFMULTI_WORKER_HOSTS and TFMULTI_TASK_INDEX."
            )
        return None, settings
    if clusters.membership.cluster is None and runtime_started():
        raise RequestError(
            f"{cluster.source} makes this worker {cluster.worker} of {len(cluster.addresses)}, but "
            "TensorFlow has already run an op, and can join a cluster only before its first. Move "
            "`tfmulti.scope()` above the first tensor, dataset, layer or model. An empty "
            "`with tfmulti.scope(): pass` at the top of the program is enough."
        )
    if clusters.membership.cluster not in (None, cluster):
        raise RequestError(
            f"{cluster.source} has changed since the first scope, and a process can join only one "
            "cluster. Start the program again."
        )
    cluster = dataclasses.replace(cluster, allowed=(*cluster.allowed, *settings.allowed_hosts))
    gpus = len(tf.config.list_physical_devices("GPU"))
    return cluster, clusters.with_given_gpus(cluster, settings, gpus, os.environ)


def start(cluster: Cluster, devices: tuple[str, ...], all_reduce: str) -> tf.distribute.Strategy:
    """A strategy over these devices of every worker."""
    build = functools.partial(
        compat.strategy, cluster.addresses, cluster.worker, devices, all_reduce, _initial
    )
    if clusters.membership.cluster:
        return build(None)
    with _route(cluster) as route:
        # gRPC would send the workers' traffic to the web proxy that many clusters set.
        direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        hosts = dataclasses.replace(cluster, addresses=tuple(route)).hosts
        os.environ["no_grpc_proxy"] = ",".join(filter(None, [direct, *hosts]))  # noqa: SIM112
        try:
            strategy = build(route)
        except tf.errors.UnknownError as error:
            raise cannot_listen(cluster, error.message) from None
    clusters.membership.cluster = cluster
    return strategy


def _route(cluster: Cluster) -> contextlib.AbstractContextManager[Sequence[str]]:
    """Around the start of the server. Yields the addresses that it listens at and dials."""
    if "all" not in cluster.allowed:
        return peers.guarding(cluster)
    logger.warning(
        "The allowed hosts are `all`, so the workers prove no secret, and whoever reaches port %d "
        "can run code as you. To admit every host that has the secret, allow 0.0.0.0/0,::/0.",
        cluster.port,
    )
    return contextlib.nullcontext(cluster.addresses)


def connect(cluster: Cluster, placement: Placement, settings: Settings, all_reduce: str) -> None:
    """Wait for the other workers, and refuse any that could not take the same steps."""
    peers.connect(cluster, settings.peer_timeout)
    others, devices = peers.program(), placement.devices
    kind = tf.DeviceSpec.from_string(devices[0]).device_type
    own = {"devices": counted(len(devices), kind)}
    for name, value in dataclasses.asdict(settings).items():
        if name in ("dtype", "sync_batch_norm", "loss_scale", "num_packs", "shard", "worker_data"):
            own[name] = f"{name}={value}"
    own["all_reduce"] = f"all_reduce={all_reduce}"  # as it was resolved
    everyone = others.exchange("the start of a scope", own)
    for name in own:
        if any(theirs[name] != own[name] for theirs in everyone):
            listing = "".join(
                f"\n  {others.watch.names([i])} has {each[name]}" for i, each in enumerate(everyone)
            )
            remedy = "num_gpus, or ask the scheduler for equal nodes" if name == "devices" else name
            raise RequestError(
                f"The workers differ in their {name}:{listing}\nPass all of them the same {remedy}."
            )
    held = others.exchange(
        "the workers' GPUs", placement.plan.uuids if all_reduce == "nccl" else ()
    )
    if sharing := [i for i, mine in enumerate(held) if _overlaps(mine, held)]:
        raise RequestError(
            f"One GPU was given to {others.watch.names(sharing)}, and NCCL needs one for each. "
            f"{clusters.how_to_divide(cluster)} To share a GPU on purpose, pass all_reduce='ring'."
        )


def _overlaps(uuids: list[str], held: list[list[str]]) -> bool:
    return sum(not set(uuids).isdisjoint(theirs) for theirs in held) > 1


def _initial(value: tf.Tensor) -> tf.Tensor:
    """Every copy of a variable starts from the chief's value, whatever each worker drew."""
    purpose = f"a new {value.dtype.name} variable of shape {tuple(value.shape)}"
    return peers.program().share_tensors(purpose, [value])[0]
