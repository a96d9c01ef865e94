"""Choose devices, claim them, and set TensorFlow up to use them and no others."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import psutil
import tensorflow as tf

from tfmulti.compat import allocator
from tfmulti.compat.devices import fail_at_once, runtime_started, split_free_blocks
from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware import limits
from tfmulti.hardware.claims import Claim
from tfmulti.hardware.gpus import Gpu, Inventory, count, numbers
from tfmulti.hardware.reservation import reserve
from tfmulti.hardware.selection import GpuPlan
from tfmulti.hardware.survey import VISIBLE_DEVICES
from tfmulti.log import logger
from tfmulti.runtime import visibility

MIB = 2**20
_CUDA_OVERHEAD = 1024 * MIB  # kept out of a GPU's logical devices, for CUDA itself
_SLACK = 1e-5  # of a GPU's memory


@dataclass(frozen=True)
class Placement:
    """The logical devices of one scope."""

    devices: tuple[str, ...]  # in replica order
    own_memory: bool  # they lie apart from the host: GPUs, or a rehearsal of their path
    shared: bool  # they are logical devices on one processor
    summary: str  # what was chosen and why
    plan: GpuPlan


@dataclass(frozen=True)
class _Limit:
    count: int
    report: Callable[[Placement], None]
    mask: str | None  # CUDA_VISIBLE_DEVICES


@dataclass
class _Process:
    """What earlier scopes did. TensorFlow keeps a GPU until the process ends, so claims stay."""

    gpus: dict[int, Gpu] = field(default_factory=dict)  # by CUDA's number
    claims: dict[str, Claim] = field(default_factory=dict)
    cpus: int = 1  # how many replicas we cut the CPU for
    # The GPUs that the script left visible, and those that the last scope left visible.
    offered: list[tf.config.PhysicalDevice] = field(default_factory=list)
    narrowed: list[tf.config.PhysicalDevice] | None = None
    limit: _Limit | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def forked(self) -> None:
        """A forked data loader that outlives a killed job must not keep its GPUs."""
        for claim in self.claims.values():
            claim.close()


_process = _Process()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _process.forked())


def limit(count: int, report: Callable[[Placement], None]) -> None:
    """For `tfmulti bench`: give each scope only its first `count` devices, and `report` all."""
    _process.limit = _Limit(count, report, os.environ.get(VISIBLE_DEVICES))


def place(settings: Settings) -> Placement:
    """Choose and claim a scope's devices. It runs no op, and can be called again at any time."""
    if (most := _process.limit) is None:
        return _place(settings)
    # CUDA has read the variable by now, so a script's own value could only confuse.
    os.environ.pop(VISIBLE_DEVICES, None)
    os.environ.update({} if most.mask is None else {VISIBLE_DEVICES: most.mask})
    most.report(found := _place(settings))
    return replace(found, devices=found.devices[: most.count])


def _place(settings: Settings) -> Placement:
    with _process.lock:
        started = runtime_started()
        visible = tf.config.get_visible_devices("GPU")
        if started or visible != _process.narrowed:
            _process.offered = visible

        def survey() -> Inventory:
            return visibility.inventory(_process.offered, started, _process.gpus)

        reservation = reserve(settings, survey, os.path.basename(next(iter(sys.argv), "")))
        plan = reservation.plan
        try:
            placement = (_on_gpus if plan.gpus else _on_cpu)(settings, plan, started)
        except BaseException:
            reservation.release()
            raise
        _process.claims.update(reservation.claims)
        if not started:  # so the GPUs of an earlier scope were never opened
            _process.gpus.clear()
            for uuid in set(_process.claims) - set(plan.uuids):
                _process.claims.pop(uuid).release()
        _process.gpus.update({gpu.ordinal: gpu for gpu in plan.gpus if gpu.ordinal is not None})
    reservation.warn()
    return placement


def _is_plain(settings: Settings) -> bool:
    """Whether a request names no devices, and so gets the logical ones of an earlier scope."""
    return settings.devices in (None, "all") and not (
        settings.num_gpus not in (None, -1) or settings.virtual_devices or settings.one_device
    )


def _cuts(device: tf.config.PhysicalDevice) -> int:
    return len(tf.config.get_logical_device_configuration(device) or [None])


def _too_late(wanted: int, has: int, what: str) -> RequestError:
    return RequestError(
        f"Asked for virtual_devices={wanted}, but TensorFlow has already fixed its devices, "
        f"with {what} as {has}.\n{visibility.RESTART}"
    )


def _on_cpu(settings: Settings, plan: GpuPlan, started: bool) -> Placement:
    replicas = plan.virtual_devices or (_process.cpus if _is_plain(settings) else 1)
    rehearsal = settings.rehearse and replicas > 1
    first = int(rehearsal)  # in a rehearsal CPU:0 is only the host
    cpu = tf.config.list_physical_devices("CPU")[0]
    if _cuts(cpu) < first + replicas:
        if started:
            what = "the CPU"
            if rehearsal:
                what += " (of which a rehearsal needs one more, for the host)"
            raise _too_late(replicas, _cuts(cpu), what)
        cuts = [tf.config.LogicalDeviceConfiguration()] * (first + replicas)
        tf.config.set_logical_device_configuration(cpu, cuts)
        _process.cpus = replicas
        # Logical devices that stay idle must not keep their cores from the others.
        _share_cpu(_process.limit.count if _process.limit else replicas)
    if not started:
        _show_only([])
    what = "the CPU" if replicas == 1 else f"{replicas} logical devices that share the CPU"
    if rehearsal:
        what += ", rehearsing the GPUs' path"
    names = tuple(f"/device:CPU:{first + i}" for i in range(replicas))
    return Placement(names, rehearsal, replicas > 1, f"Using {what} ({plan.reason})", plan)


def _share_cpu(replicas: int) -> None:
    """Keep replicas out of each other's way on one processor, unless the user has set these."""
    # Each op would spread over all cores, and wake threads that the other replicas are using.
    pools = tf.config.threading
    if not (pools.get_intra_op_parallelism_threads() or os.getenv("TF_NUM_INTRAOP_THREADS")):
        pools.set_intra_op_parallelism_threads(max(1, int(limits.cores()[0] // replicas)))
    # The system's allocator takes large tensors back after each step, and faults them in again.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(psutil.virtual_memory().total // MIB))


def _on_gpus(settings: Settings, plan: GpuPlan, started: bool) -> Placement:
    physical = visibility.physical_gpus()
    chosen = [physical[gpu.ordinal] for gpu in plan.gpus if gpu.ordinal is not None]
    wanted = plan.virtual_devices or 1
    # `list_local_devices()` opens every GPU and fixes their numbers, yet starts no runtime.
    fixed = started or visibility.contexts() >= set(physical)
    if _cuts(chosen[0]) < wanted:
        if fixed:
            raise _too_late(wanted, _cuts(chosen[0]), f"GPU {plan.gpus[0].number}")
        _cut(chosen[0], plan.gpus[0], wanted)
    if not fixed:
        _show_only(chosen)
    elif not started:
        _show_only(list(physical.values()))
    visible = tf.config.get_visible_devices("GPU")
    if not started:
        _grow(visible)
        fail_at_once()
    allocator.record_failures()
    if fixed and not _process.gpus and (spare := len(visible) - len(chosen)):
        logger.warning(
            "TensorFlow opened its devices before the scope, so it also holds memory on %s that "
            "the scope does not use. %s",
            count(spare),
            visibility.RESTART,
        )
    # TensorFlow numbers the visible GPUs' cuts in its own order, whatever order it was given.
    cuts = [
        device for device in physical.values() if device in visible for _ in range(_cuts(device))
    ]
    names = tuple(
        f"/device:GPU:{cuts.index(device) + i}"
        for device in chosen
        for i in range(_cuts(device) if _is_plain(settings) else wanted)
    )
    shared = len(names) > len(chosen)
    what = _describe(plan.gpus)
    if shared:
        what = f"{len(names)} logical devices that share {what}"
    return Placement(names, True, shared, f"Using {what} ({plan.reason})", plan)


def _describe(gpus: Sequence[Gpu]) -> str:
    models = ", ".join(dict.fromkeys(gpu.name for gpu in gpus))
    which = f"GPU {gpus[0].number}" if len(gpus) == 1 else f"{len(gpus)} GPUs: {numbers(gpus)}"
    return which if models == "GPU" else f"{which} [{models}]"


def _show_only(physical: Sequence[tf.config.PhysicalDevice]) -> None:
    if listed := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices([device for device in listed if device in physical], "GPU")
    _process.narrowed = tf.config.get_visible_devices("GPU")


def _grow(physical: Sequence[tf.config.PhysicalDevice]) -> None:
    """Take memory as it is needed, and not all at once."""
    # Memory then comes in blocks of powers of two, and a tensor would take up to 128 MiB too much.
    split_free_blocks(_SLACK)
    devices = tf.config.list_physical_devices()
    if any(tf.config.get_logical_device_configuration(device) for device in devices):
        # Once any device is cut, even the CPU, TensorFlow drops the setting below.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    for device in physical:
        if not tf.config.get_logical_device_configuration(device):
            tf.config.experimental.set_memory_growth(device, True)


def _cut(device: tf.config.PhysicalDevice, gpu: Gpu, parts: int) -> None:
    """Each part needs a memory limit: an equal share of what the GPU has left."""
    if gpu.memory_total is None:
        limit = 1024
    else:
        left = gpu.memory_total - (gpu.memory_used or 0)
        limit = max(left - _CUDA_OVERHEAD, left // 2) // parts // MIB
    cut = tf.config.LogicalDeviceConfiguration(memory_limit=max(limit, 1))
    tf.config.set_logical_device_configuration(device, [cut] * parts)
