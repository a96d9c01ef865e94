"""Decide which GPUs meet a request. Pure functions."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tfmulti.config import device_lists
from tfmulti.config.device_lists import Entry, Physical, Span
from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware.gpus import Gpu, Inventory, count, listing, numbers
from tfmulti.hardware.numbering import with_uuid

# Writes a setting the way that this user would type it.
Spell = Callable[[str, object], str]


def as_argument(name: str, value: object) -> str:
    return f"{name}={json.dumps(value) if isinstance(value, str) else value}"


class Shortage(RequestError):
    """Too few GPUs are free now. Waiting can help."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}\n{remedy}".rstrip())
        self.problem = problem


@dataclass(frozen=True)
class GpuPlan:
    """The GPUs to use, in replica order. With none, the CPU."""

    gpus: tuple[Gpu, ...] = ()
    virtual_devices: int | None = None
    reason: str = ""
    warnings: tuple[str, ...] = ()

    @property
    def uuids(self) -> tuple[str, ...]:
        """For NVML. A GPU has none when there is no driver to ask."""
        return tuple(gpu.uuid for gpu in self.gpus if gpu.uuid)


def select(settings: Settings, inventory: Inventory, spell: Spell = as_argument) -> GpuPlan:
    """Raises `Shortage` where waiting could help, and `RequestError` where it could not."""
    plan = _Selection(settings, inventory, spell).plan()
    return replace(plan, virtual_devices=settings.virtual_devices)


def wants_cpu(settings: Settings) -> bool:
    return settings.devices == "cpu" or settings.num_gpus == 0


@dataclass(frozen=True)
class _Selection:
    settings: Settings
    inventory: Inventory
    spell: Spell

    @property
    def usable(self) -> list[Gpu]:
        return [gpu for gpu in self.inventory.gpus if not gpu.unusable]

    @property
    def asked(self) -> str:
        """The settings that bear on the choice, as the user would type them."""
        s = self.settings
        given = {
            "devices": None if s.devices is None else device_lists.show(s.devices),
            "num_gpus": s.num_gpus,
            "virtual_devices": s.virtual_devices,
            "distribution_strategy": s.distribution_strategy if s.one_device else None,
        }
        return " and ".join(self.spell(k, v) for k, v in given.items() if v is not None)

    def plan(self) -> GpuPlan:
        s = self.settings
        if s.one_device and (s.virtual_devices or 1) > 1:
            raise self.refusal("these contradict each other", "Drop one of them.")
        if wants_cpu(s):
            if s.num_gpus or s.devices not in (None, "cpu", ()):
                raise self.refusal("these contradict each other", "Drop one of them.")
            return GpuPlan(reason=f"as asked by {self.asked}")
        if s.devices is not None:
            plan = self.named(s.devices)
        elif s.num_gpus and s.num_gpus > 0:
            plan = self.counted(s.num_gpus)
        else:
            plan = self.every_free()
        warnings = self.inventory.warnings
        if self.inventory.obstacle and not plan.gpus:
            warnings += (f"Training on the CPU, and not on a GPU. {self.inventory.obstacle}",)
        return replace(plan, warnings=warnings + plan.warnings)

    def named(self, devices: device_lists.Devices) -> GpuPlan:
        gpus = list(self.usable) if devices == "all" else []
        for entry in () if isinstance(devices, str) else devices:
            for gpu in self.look_up(entry):
                if gpu in gpus:
                    once = self.spell("devices", numbers(gpus).replace(" ", ""))
                    raise self.refusal(
                        f"GPU {gpu.number} is named twice",
                        f"Name each GPU once, as in {once}. To cut one GPU into several "
                        f"devices, pass {self.spell('virtual_devices', 2)}.",
                    )
                gpus.append(gpu)
        wanted = self.settings.num_gpus
        if wanted is not None and len(gpus) != (len(self.usable) if wanted < 0 else wanted):
            raise self.refusal(
                f"these contradict each other: the list names {count(len(gpus))}",
                "Drop one of them: devices names GPUs, and num_gpus counts them.",
            )
        self.check_single(len(gpus))
        for gpu in gpus:
            if gpu.unusable:
                raise self.refusal(f"GPU {gpu.number} cannot be used")
        if not gpus:
            empty = devices == () and self.usable
            return GpuPlan(reason="the list of devices is empty" if empty else self.absence())
        taken = [gpu for gpu in gpus if not gpu.free]
        if taken and self.settings.wait:
            raise Shortage(f"Asked for {self.asked}, but not all are free.{listing(taken)}")
        warnings = [
            f"GPU {gpu.number} is {gpu.state}. Using it all the same, as asked." for gpu in taken
        ]
        return GpuPlan(tuple(gpus), reason=f"as asked by {self.asked}", warnings=tuple(warnings))

    def look_up(self, entry: Entry) -> list[Gpu]:
        gpus = self.inventory.gpus
        if isinstance(entry, Physical):
            found = [gpu for gpu in gpus if gpu.ordinal == entry.ordinal]
        elif isinstance(entry, Span):
            if entry.first > entry.last:
                raise self.refusal(
                    f"the range {entry} is reversed", f"Type {entry.last}-{entry.first}."
                )
            first = {gpu.number: gpu for gpu in reversed(gpus)}  # of a MIG GPU's instances
            for number in range(entry.first, entry.last + 1):  # ends at the first that is missing
                if number not in first:
                    raise self.refusal(f"there is no GPU {number}")
            return [first[number] for number in range(entry.first, entry.last + 1)]
        else:
            found = with_uuid(gpus, entry)
            if len(found) > 1:
                uuids = ", ".join(gpu.uuid for gpu in found)
                raise self.refusal(f"{entry} fits several GPUs", f"Type more of one: {uuids}.")
            if not found and with_uuid(self.inventory.hidden, entry):
                raise self.refusal(f"CUDA_VISIBLE_DEVICES hides {entry}")
        if not found:
            raise self.refusal(f"there is no GPU {entry}")
        return found

    def counted(self, wanted: int) -> GpuPlan:
        self.check_single(wanted)
        if wanted > len(self.usable):
            fewer = f"Pass {self.spell('num_gpus', len(self.usable))}." if self.usable else ""
            problem = f"only {len(self.usable)} can be used" if self.usable else "there is none"
            raise self.refusal(problem, fewer, asked=count(wanted))
        free = _best_first([gpu for gpu in self.usable if gpu.free])
        if len(free) < wanted:
            raise self.shortage(wanted, free)
        reason = f"the least loaded of {len(free)} free" if len(free) > wanted else "every free GPU"
        return self.chosen(free[:wanted], f"{reason}, for {self.asked}")

    def every_free(self) -> GpuPlan:
        s = self.settings
        if not self.usable:
            return GpuPlan(reason=self.absence())
        single = s.one_device or s.virtual_devices
        most = 1 if single else min(s.max_gpus or len(self.usable), len(self.usable))
        own = [gpu for gpu in self.usable if gpu.own and s.num_gpus is None]
        free = _best_first(own or [gpu for gpu in self.usable if gpu.free])
        needed = most if s.wait and s.max_gpus and not own else 1
        if len(free) >= needed:
            reason = "every free GPU"
            if own:
                reason = "held by this job"
            elif len(free) > most:
                cause = self.asked if single else f"TFMULTI_NUM_GPUS={s.max_gpus}"
                reason = f"the least loaded of {len(free)} free, for {cause}"
            elif not free[0].monitored:
                reason = "every GPU that TensorFlow lists, since NVML gives no readings"
            return self.chosen(free[:most], reason)
        unclaimed = _best_first([gpu for gpu in self.usable if not gpu.holder])
        if s.wait or not unclaimed:
            raise self.shortage(needed, free)
        warning = (
            f"No GPU is free, so GPU {unclaimed[0].number} is shared with another program. "
            f"Pass {self.spell('wait', True)} to queue for a free one.{listing(self.usable)}"
        )
        return GpuPlan(
            (unclaimed[0],), reason="the least loaded, as none is free", warnings=(warning,)
        )

    def chosen(self, gpus: Sequence[Gpu], reason: str) -> GpuPlan:
        for gpu in self.inventory.gpus:
            if not gpu.free:
                reason += f"; {gpu.number} is {gpu.state}"
        if self.inventory.hidden:
            reason += f"; CUDA_VISIBLE_DEVICES hides {len(self.inventory.hidden)} more"
        return GpuPlan(tuple(gpu for gpu in self.inventory.gpus if gpu in gpus), reason=reason)

    def check_single(self, gpus: int) -> None:
        if gpus > 1 and (self.settings.virtual_devices or self.settings.one_device):
            name = "virtual_devices" if self.settings.virtual_devices else "distribution_strategy"
            raise self.refusal(
                f"that {name} goes with one GPU, not {gpus}",
                f"Pass {self.spell('num_gpus', 1)}, or drop {name}.",
            )

    def absence(self) -> str:
        if self.inventory.gpus:
            return "no GPU can be used"
        if self.inventory.hidden:
            return f"CUDA_VISIBLE_DEVICES={self.inventory.mask!r} hides every GPU"
        return "no GPU was found"

    def shortage(self, wanted: int, free: Sequence[Gpu]) -> Shortage:
        which = numbers(sorted(free, key=lambda gpu: gpu.number))
        state = {0: "none is free", 1: f"1 is free: {which}"}.get(len(free))
        fewer = f"{self.spell('num_gpus', len(free))}, or " if free else ""
        them = "them" if wanted > 1 else "one"
        return Shortage(
            f"Asked for {count(wanted)}, but {state or f'{len(free)} are free: {which}'}."
            + listing(gpu for gpu in self.inventory.gpus if not gpu.free),
            f"Pass {fewer}{self.spell('wait', True)} to queue for {them}.",
        )

    def refusal(self, problem: str, remedy: str = "", asked: str = "") -> RequestError:
        """What was asked, what exists and what to type."""
        gpus, mask = self.inventory.gpus, self.inventory.mask
        exists = f"This machine has {count(len(gpus))}: {numbers(gpus)}."
        if not gpus:
            exists = f"{self.absence()[0].upper()}{self.absence()[1:]}."
        elif mask is not None:
            exists = f"CUDA_VISIBLE_DEVICES={mask} leaves {count(len(gpus))}, "
            exists += f"which count from 0 within it: {numbers(gpus)}."
        if not remedy and self.usable:
            example = self.spell("devices", numbers(self.usable).replace(" ", ""))
            remedy = f"Choose among them, as in {example}, or count them with num_gpus."
        lines = [
            f"Asked for {asked or self.asked}, but {problem}. {exists}{listing(gpus)}",
            *self.inventory.warnings,
            self.inventory.obstacle,
            remedy or f"Pass {self.spell('devices', 'cpu')} to run on the CPU.",
        ]
        return RequestError("\n".join(filter(None, lines)))


def _best_first(gpus: Sequence[Gpu]) -> list[Gpu]:
    """A job's own GPUs, then by load and memory in use. A missing reading counts as the worst."""

    def rank(gpu: Gpu) -> tuple[float, ...]:
        load = 101 if gpu.load is None else gpu.load
        memory = 1.01 if gpu.memory_share is None else round(gpu.memory_share, 2)
        # Among busy GPUs, one that has no memory left is no use however idle it is.
        return (not gpu.own, gpu.busy and memory > 0.9, load, memory, gpu.number)

    return sorted(gpus, key=rank)
