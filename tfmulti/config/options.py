"""The one table of settings: how each is named, read and explained."""

import math
from dataclasses import dataclass

from tfmulti.config import device_lists, values

MAX_VIRTUAL_DEVICES = 64


@dataclass(frozen=True)
class Option:
    """One way to give a setting. Its name is that of the argument, the flag and the variable."""

    name: str
    read: values.Reader
    help: str | None  # None for a setting that has no flag
    switch: bool = False  # `--name` and `--noname` need no value
    sets: str | None = None  # the setting that this is another name for

    @property
    def variable(self) -> str:
        return f"TFMULTI_{self.name.upper()}"


# TensorFlow's HierarchicalCopyAllReduce drops the last of an odd number of replicas. Its users
# want a reduction by copies, without NCCL, and `one_device` is one.
_all_reduce = values.choice(
    "auto", "nccl", "ring", "one_device", synonyms={"hierarchical_copy": "one_device"}
)

OPTIONS = (
    Option("devices", device_lists.parse, f"Which devices to use: {device_lists.FORMS}."),
    Option("num_gpus", values.gpu_count, "How many free GPUs to use: 0 is the CPU, -1 is all."),
    Option(
        "virtual_devices",
        values.integer(1, MAX_VIRTUAL_DEVICES, f"a count from 1 to {MAX_VIRTUAL_DEVICES}"),
        "Cut the one chosen GPU, or the CPU, into this many devices.",
    ),
    Option("wait", values.patience, "Wait for free GPUs; --wait=N gives up after N s.", True),
    Option("dtype", values.policy, "fp32, or fp16 or bf16 for mixed precision."),
    Option("sync_batch_norm", values.boolean, "Normalize over the whole batch (default).", True),
    Option(
        "xla",
        values.auto_or_boolean,
        "Compile the step with XLA: auto (default), true or false.",
        True,
    ),
    Option(
        "xla_collectives",
        values.auto_or_boolean,
        "Run collectives inside XLA: auto (default) after a check, true or false.",
        True,
    ),
    Option(
        "offload",
        values.auto_or_boolean,
        "Move a dataset's last maps to the devices: auto (default) on several GPUs, true or false.",
        True,
    ),
    Option("all_reduce", _all_reduce, "auto (default), nccl, ring or one_device."),
    Option(
        "shard",
        values.choice("none", "optimizer", "weights", synonyms={"false": "none"}),
        "What the devices divide to save memory: none (default), optimizer or weights.",
    ),
    Option("peer_timeout", values.seconds, "Seconds to wait for another worker (default 300)."),
    Option(
        "worker_data",
        values.choice("auto", "same", "own"),
        "Whether workers have the same data or each its own: auto (default), same or own.",
    ),
    Option(
        "allowed_hosts",
        values.networks,
        "Further hosts or networks that may connect to a worker. With all, no secret is asked.",
    ),
    Option("rehearse", values.boolean, None),
    # Model Garden's names.
    Option(
        "distribution_strategy",
        values.choice("off", "one_device", "mirrored", "multi_worker_mirrored"),
        "off, one_device, mirrored or multi_worker_mirrored.",
    ),
    Option("all_reduce_alg", _all_reduce, "Another name for --all_reduce.", sets="all_reduce"),
    Option("enable_xla", values.boolean, "Another name for --xla.", True, sets="xla"),
    Option("loss_scale", values.loss_scale, "With fp16: dynamic (default) or a fixed number."),
    Option(
        "num_packs",
        values.integer(0, math.inf, "a count from 0 up"),
        "How many buckets the gradients are reduced in.",
    ),
    Option("worker_hosts", values.hosts, "Every worker's host:port, separated by commas."),
    Option("task_index", values.task_index, "This worker's place in --worker_hosts, from 0."),
)
