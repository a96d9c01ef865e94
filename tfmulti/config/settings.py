"""The settings in force: argument, then parsed flag, then `TFMULTI_<NAME>`, then default."""

import os
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from tfmulti.config import device_lists
from tfmulti.config.options import OPTIONS
from tfmulti.errors import RequestError


@dataclass(frozen=True)
class Settings:
    """What the user asked for. `hardware.select` decides whether the machine can meet it."""

    devices: device_lists.Devices | None = None
    num_gpus: int | None = None
    max_gpus: int | None = None  # a positive TFMULTI_NUM_GPUS: fewer GPUs are no error
    virtual_devices: int | None = None
    wait: float = 0.0  # seconds, and infinite for `wait=True`
    dtype: str | None = None  # a Keras policy's name; None leaves Keras's policy as it is
    sync_batch_norm: bool = True
    xla: Literal["auto"] | bool = "auto"
    xla_collectives: Literal["auto"] | bool = "auto"
    offload: Literal["auto"] | bool = "auto"
    all_reduce: Literal["auto", "nccl", "ring", "one_device"] = "auto"
    shard: Literal["none", "optimizer", "weights"] = "none"
    peer_timeout: float = 300.0
    worker_data: Literal["auto", "same", "own"] = "auto"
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


_overruled: dict[str, Any] = {}


def overrule(values: Mapping[str, object]) -> None:
    """Let these fields win over whatever the program asks for, as they do under `tfmulti bench`."""
    _overruled.update(values)


def resolve(**arguments: object) -> Settings:
    """The settings in force for these arguments, of which None means "not given"."""
    if unknown := set(arguments) - {option.name for option in OPTIONS}:
        raise TypeError(f"No such setting: {', '.join(sorted(unknown))}")
    given: Mapping[str, object] = {}
    if "absl.flags" in sys.modules:  # else there are no flags, and the commands start sooner
        from tfmulti.config import flags

        given = flags.given()
    variables = {option.name: os.environ.get(option.variable) for option in OPTIONS}
    return replace(combine(arguments, given, variables), **_overruled)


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
