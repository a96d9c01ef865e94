"""Choose cards and claim them in one step, waiting if asked to."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware import claims
from tfmulti.hardware.cards import Card, Inventory
from tfmulti.hardware.selection import Plan, Shortage, Spell, as_argument, select, wants_cpu
from tfmulti.log import logger

POLL_SECONDS = 0.25
_REMINDER_SECONDS = 300


@dataclass(frozen=True)
class Reservation:
    """A plan and its new claims, by UUID. A card that was held already, by anyone, has none."""

    plan: Plan
    claims: dict[str, claims.Claim]

    def release(self) -> None:
        for claim in self.claims.values():
            claim.release()


def with_holders(inventory: Inventory) -> Inventory:
    """The inventory with its claims filled in, for showing."""
    if not any(card.uuid for card in (*inventory.cards, *inventory.hidden)):
        return inventory
    with claims.ledger() as ledger:
        return replace(
            inventory,
            cards=tuple(_with_holder(card, ledger) for card in inventory.cards),
            hidden=tuple(_with_holder(card, ledger) for card in inventory.hidden),
        )


def _with_holder(card: Card, ledger: claims.Ledger) -> Card:
    if not card.uuid or card.own:
        return card
    try:
        holder = card.holder or ledger.holder(card.uuid)
    except PermissionError as error:
        return replace(card, unusable=card.unusable or str(error))
    own = card.uuid in claims.inherited() and not card.holder
    return replace(card, holder=holder, own=own)


def try_reserve(
    settings: Settings, inventory: Inventory, command: str, spell: Spell = as_argument
) -> Reservation:
    """Claim all the cards or none, so that no two requests can wait on each other."""
    if wants_cpu(settings) or not any(c.uuid and not c.unusable for c in inventory.cards):
        return Reservation(select(settings, inventory, spell), {})
    with claims.ledger() as ledger:
        cards = tuple(_with_holder(card, ledger) for card in inventory.cards)
        plan = select(settings, replace(inventory, cards=cards), spell)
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
                logger.info("Waiting for cards. %s", shown)
        time.sleep(POLL_SECONDS)
