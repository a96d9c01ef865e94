"""The one table of settings: argument, then parsed flag, then `TFMULTI_<NAME>`, then default."""

import math
import os
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tfmulti import device_lists, values
from tfmulti.errors import RequestError

MAX_VIRTUAL_DEVICES = 64


@dataclass(frozen=True)
class Settings:
    """What the user asked for. `hardware.select` decides whether the machine can meet it."""

    devices: device_lists.Devices | None = None
    num_gpus: int | None = None
    max_gpus: int | None = None  # a positive TFMULTI_NUM_GPUS: fewer cards are no error
    virtual_devices: int | None = None
    wait: float = 0.0  # seconds, and infinite for `wait=True`
    dtype: str | None = None  # a Keras policy's name; None leaves Keras's policy as it is
    sync_batch_norm: bool = True
    xla: Literal["auto"] | bool = "auto"
    all_reduce: Literal["auto", "nccl", "ring", "one_device"] = "auto"
    shard: Literal["none", "optimizer", "weights"] = "none"
    trial: bool | None = None  # accepted, and has no effect
    peer_timeout: float = 300.0
    rehearse: bool = False
    loss_scale: Literal["dynamic"] | float | None = None
    num_packs: int | None = None
    worker_hosts: tuple[str, ...] = ()
    task_index: int | None = None
    allowed_hosts: tuple[str, ...] = ()
    distribution_strategy: str | None = None

    @property
    def one_device(self) -> bool:
        """Whether Model Garden's flag rules out more than one device."""
        return self.distribution_strategy in ("off", "one_device")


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
    Option("num_gpus", values.card_count, "How many free cards to use: 0 is the CPU, -1 is all."),
    Option(
        "virtual_devices",
        values.integer(1, MAX_VIRTUAL_DEVICES, f"a count from 1 to {MAX_VIRTUAL_DEVICES}"),
        "Cut the one chosen card, or the CPU, into this many devices.",
    ),
    Option("wait", values.patience, "Wait for free cards; --wait=N gives up after N s.", True),
    Option("dtype", values.policy, "fp32, or fp16 or bf16 for mixed precision."),
    Option("sync_batch_norm", values.boolean, "Normalize over the whole batch (default).", True),
    Option("xla", values.xla, "Compile the step with XLA: auto (default), true or false.", True),
    Option("all_reduce", _all_reduce, "auto (default), nccl, ring or one_device."),
    Option(
        "shard",
        values.choice("none", "optimizer", "weights", synonyms={"false": "none"}),
        "What the devices divide to save memory: none (default), optimizer or weights.",
    ),
    Option("trial", values.boolean, "Has no effect.", True),
    Option("peer_timeout", values.seconds, "Seconds to wait for another worker (default 300)."),
    Option(
        "allowed_hosts",
        values.networks,
        "Further hosts or networks that may connect to a worker, or all.",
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


def resolve(**arguments: object) -> Settings:
    """The settings in force for these arguments, of which None means "not given"."""
    if unknown := set(arguments) - {option.name for option in OPTIONS}:
        raise TypeError(f"No such setting: {', '.join(sorted(unknown))}")
    given: Mapping[str, object] = {}
    if "absl.flags" in sys.modules:  # else there are no flags, and the commands start sooner
        from tfmulti import flags

        given = flags.given()
    variables = {option.name: os.environ.get(option.variable) for option in OPTIONS}
    return combine(arguments, given, variables)


def combine(
    arguments: Mapping[str, object], flags: Mapping[str, object], variables: Mapping[str, object]
) -> Settings:
    """Let each level fill in what the stronger ones left open."""
    chosen: dict[str, Any] = {}
    for level, given in enumerate((arguments, flags, variables)):
        settled = set(chosen)
        if settled & {"devices", "num_gpus"}:  # two answers to one question
            settled |= {"devices", "num_gpus"}
        if chosen.get("distribution_strategy") in ("off", "one_device"):
            settled.add("virtual_devices")
        labels: dict[str, str] = {}
        for option in OPTIONS:
            name, raw = option.sets or option.name, given.get(option.name)
            if name in settled or raw is None or (isinstance(raw, str) and not raw.strip()):
                continue
            label = (option.name, f"--{option.name}", option.variable)[level]
            label += f"={_shown(raw)}"
            try:
                value = option.read(raw)
            except ValueError as error:
                raise RequestError(f"Cannot use {label}: {error}.") from None
            if name in labels and chosen[name] != value:
                raise RequestError(f"{labels[name]} contradicts {label}. Keep one of them.")
            chosen[name], labels[name] = value, label
        is_variable = level == 2
        if is_variable and "num_gpus" in labels and chosen["num_gpus"] > 0:
            chosen["max_gpus"] = chosen.pop("num_gpus")
    return Settings(**chosen)


def _shown(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 200
    return shortener.repr(value)
