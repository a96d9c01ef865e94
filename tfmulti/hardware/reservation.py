"""Choose GPUs and claim them in one step, waiting if asked to."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware import claims
from tfmulti.hardware.gpus import Gpu, Inventory
from tfmulti.hardware.selection import GpuPlan, Shortage, Spell, as_argument, select, wants_cpu
from tfmulti.log import logger

POLL_SECONDS = 0.25
_REMINDER_SECONDS = 300


@dataclass(frozen=True)
class Reservation:
    """A plan and its new claims, by UUID. A GPU that was held already, by anyone, has none."""

    plan: GpuPlan
    claims: dict[str, claims.Claim]

    def warn(self) -> None:
        for warning in self.plan.warnings:
            logger.warning("%s", warning)

    def release(self) -> None:
        for claim in self.claims.values():
            claim.release()


def with_holders(inventory: Inventory) -> Inventory:
    """The inventory with its claims filled in, for showing."""
    if not any(gpu.uuid for gpu in (*inventory.gpus, *inventory.hidden)):
        return inventory
    with claims.ledger() as ledger:
        return replace(
            inventory,
            gpus=tuple(_with_holder(gpu, ledger) for gpu in inventory.gpus),
            hidden=tuple(_with_holder(gpu, ledger) for gpu in inventory.hidden),
        )


def _with_holder(gpu: Gpu, ledger: claims.Ledger) -> Gpu:
    if not gpu.uuid or gpu.own:
        return gpu
    try:
        holder = gpu.holder or ledger.holder(gpu.uuid)
    except PermissionError as error:
        return replace(gpu, unusable=gpu.unusable or str(error))
    own = gpu.uuid in claims.inherited() and not gpu.holder
    return replace(gpu, holder=holder, own=own)


def try_reserve(
    settings: Settings, inventory: Inventory, command: str, spell: Spell = as_argument
) -> Reservation:
    """Claim all the GPUs or none, so that no two requests can wait on each other."""
    if wants_cpu(settings) or not any(gpu.uuid and not gpu.unusable for gpu in inventory.gpus):
        return Reservation(select(settings, inventory, spell), {})
    with claims.ledger() as ledger:
        gpus = tuple(_with_holder(gpu, ledger) for gpu in inventory.gpus)
        plan = select(settings, replace(inventory, gpus=gpus), spell)
        taken = {uuid: ledger.take(uuid, command) for uuid in plan.uuids}
    return Reservation(plan, {uuid: claim for uuid, claim in taken.items() if claim})


def reserve(
    settings: Settings, survey: Callable[[], Inventory], command: str, spell: Spell = as_argument
) -> Reservation:
    """`command` is what other users are shown as the holder."""
    start = time.monotonic()
    shown, shown_at = "", -math.inf
    while True:
        try:
            return try_reserve(settings, survey(), command, spell)
        except Shortage as shortage:
            if not settings.wait:
                raise
            now = time.monotonic()
            if now - start >= settings.wait:
                raise RequestError(
                    f"Gave up after waiting {settings.wait:g} s. {shortage.problem}\n"
                    f"Pass {spell('wait', True)} to wait with no limit."
                ) from None
            # Loads change all the time, so a change alone does not earn a new message.
            if now - shown_at >= (30 if shortage.problem != shown else _REMINDER_SECONDS):
                shown, shown_at = shortage.problem, now
                logger.info("Waiting for GPUs. %s", shown)
        time.sleep(POLL_SECONDS)
