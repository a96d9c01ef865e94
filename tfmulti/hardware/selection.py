"""Decide which cards meet a request. Pure functions."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tfmulti.config import device_lists
from tfmulti.config.device_lists import Entry, Physical, Span
from tfmulti.config.settings import Settings
from tfmulti.errors import RequestError
from tfmulti.hardware.cards import Card, Inventory, count, listing, numbers
from tfmulti.hardware.numbering import with_uuid

# Writes a setting the way that this user would type it.
Spell = Callable[[str, object], str]


def as_argument(name: str, value: object) -> str:
    return f"{name}={json.dumps(value) if isinstance(value, str) else value}"


class Shortage(RequestError):
    """Too few cards are free now. Waiting can help."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}\n{remedy}".rstrip())
        self.problem = problem


@dataclass(frozen=True)
class Plan:
    """The cards to use, in replica order. With none, the CPU."""

    cards: tuple[Card, ...] = ()
    virtual_devices: int | None = None
    reason: str = ""
    warnings: tuple[str, ...] = ()

    @property
    def uuids(self) -> tuple[str, ...]:
        """For NVML. A card has none when there is no driver to ask."""
        return tuple(card.uuid for card in self.cards if card.uuid)


def select(settings: Settings, inventory: Inventory, spell: Spell = as_argument) -> Plan:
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
    def usable(self) -> list[Card]:
        return [card for card in self.inventory.cards if not card.unusable]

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

    def plan(self) -> Plan:
        s = self.settings
        if s.one_device and (s.virtual_devices or 1) > 1:
            raise self.refusal("these contradict each other", "Drop one of them.")
        if wants_cpu(s):
            if s.num_gpus or s.devices not in (None, "cpu", ()):
                raise self.refusal("these contradict each other", "Drop one of them.")
            return Plan(reason=f"as asked by {self.asked}")
        if s.devices is not None:
            plan = self.named(s.devices)
        elif s.num_gpus and s.num_gpus > 0:
            plan = self.counted(s.num_gpus)
        else:
            plan = self.every_free()
        warnings = self.inventory.warnings
        if self.inventory.obstacle and not plan.cards:
            warnings += (f"Training on the CPU, and not on a GPU. {self.inventory.obstacle}",)
        return replace(plan, warnings=warnings + plan.warnings)

    def named(self, devices: device_lists.Devices) -> Plan:
        cards = list(self.usable) if devices == "all" else []
        for entry in () if isinstance(devices, str) else devices:
            for card in self.look_up(entry):
                if card in cards:
                    once = self.spell("devices", numbers(cards).replace(" ", ""))
                    raise self.refusal(
                        f"card {card.number} is named twice",
                        f"Name each card once, as in {once}. To cut one card into several "
                        f"devices, pass {self.spell('virtual_devices', 2)}.",
                    )
                cards.append(card)
        wanted = self.settings.num_gpus
        if wanted is not None and len(cards) != (len(self.usable) if wanted < 0 else wanted):
            raise self.refusal(
                f"these contradict each other: the list names {count(len(cards))}",
                "Drop one of them: devices names cards, and num_gpus counts them.",
            )
        self.check_single(len(cards))
        for card in cards:
            if card.unusable:
                raise self.refusal(f"card {card.number} cannot be used")
        if not cards:
            empty = devices == () and self.usable
            return Plan(reason="the list of devices is empty" if empty else self.absence())
        taken = [card for card in cards if not card.free]
        if taken and self.settings.wait:
            raise Shortage(f"Asked for {self.asked}, but not all are free.{listing(taken)}")
        warnings = [f"GPU {c.number} is {c.state}. Using it all the same, as asked." for c in taken]
        return Plan(tuple(cards), reason=f"as asked by {self.asked}", warnings=tuple(warnings))

    def look_up(self, entry: Entry) -> list[Card]:
        cards = self.inventory.cards
        if isinstance(entry, Physical):
            found = [card for card in cards if card.ordinal == entry.ordinal]
        elif isinstance(entry, Span):
            if entry.first > entry.last:
                raise self.refusal(
                    f"the range {entry} is reversed", f"Type {entry.last}-{entry.first}."
                )
            first = {card.number: card for card in reversed(cards)}  # of a MIG card's instances
            for number in range(entry.first, entry.last + 1):  # ends at the first that is missing
                if number not in first:
                    raise self.refusal(f"there is no card {number}")
            return [first[number] for number in range(entry.first, entry.last + 1)]
        else:
            found = with_uuid(cards, entry)
            if len(found) > 1:
                uuids = ", ".join(card.uuid for card in found)
                raise self.refusal(f"{entry} fits several cards", f"Type more of one: {uuids}.")
            if not found and with_uuid(self.inventory.hidden, entry):
                raise self.refusal(f"CUDA_VISIBLE_DEVICES hides {entry}")
        if not found:
            raise self.refusal(f"there is no card {entry}")
        return found

    def counted(self, wanted: int) -> Plan:
        self.check_single(wanted)
        if wanted > len(self.usable):
            fewer = f"Pass {self.spell('num_gpus', len(self.usable))}." if self.usable else ""
            problem = f"only {len(self.usable)} can be used" if self.usable else "there is none"
            raise self.refusal(problem, fewer, asked=count(wanted))
        free = _best_first([card for card in self.usable if card.free])
        if len(free) < wanted:
            raise self.shortage(wanted, free)
        reason = (
            f"the least loaded of {len(free)} free" if len(free) > wanted else "every free card"
        )
        return self.chosen(free[:wanted], f"{reason}, for {self.asked}")

    def every_free(self) -> Plan:
        s = self.settings
        if not self.usable:
            return Plan(reason=self.absence())
        single = s.one_device or s.virtual_devices
        most = 1 if single else min(s.max_gpus or len(self.usable), len(self.usable))
        own = [card for card in self.usable if card.own and s.num_gpus is None]
        free = _best_first(own or [card for card in self.usable if card.free])
        needed = most if s.wait and s.max_gpus and not own else 1
        if len(free) >= needed:
            reason = "every free card"
            if own:
                reason = "held by this job"
            elif len(free) > most:
                cause = self.asked if single else f"TFMULTI_NUM_GPUS={s.max_gpus}"
                reason = f"the least loaded of {len(free)} free, for {cause}"
            elif not free[0].monitored:
                reason = "every card that TensorFlow lists, since NVML gives no readings"
            return self.chosen(free[:most], reason)
        unclaimed = _best_first([card for card in self.usable if not card.holder])
        if s.wait or not unclaimed:
            raise self.shortage(needed, free)
        warning = (
            f"No card is free, so GPU {unclaimed[0].number} is shared with another program. "
            f"Pass {self.spell('wait', True)} to queue for a free one.{listing(self.usable)}"
        )
        return Plan(
            (unclaimed[0],), reason="the least loaded, as none is free", warnings=(warning,)
        )

    def chosen(self, cards: Sequence[Card], reason: str) -> Plan:
        for card in self.inventory.cards:
            if not card.free:
                reason += f"; {card.number} is {card.state}"
        if self.inventory.hidden:
            reason += f"; CUDA_VISIBLE_DEVICES hides {len(self.inventory.hidden)} more"
        return Plan(tuple(card for card in self.inventory.cards if card in cards), reason=reason)

    def check_single(self, cards: int) -> None:
        if cards > 1 and (self.settings.virtual_devices or self.settings.one_device):
            name = "virtual_devices" if self.settings.virtual_devices else "distribution_strategy"
            raise self.refusal(
                f"that {name} goes with one card, not {cards}",
                f"Pass {self.spell('num_gpus', 1)}, or drop {name}.",
            )

    def absence(self) -> str:
        if self.inventory.cards:
            return "no GPU can be used"
        if self.inventory.hidden:
            return f"CUDA_VISIBLE_DEVICES={self.inventory.fence!r} hides every GPU"
        return "no GPU was found"

    def shortage(self, wanted: int, free: Sequence[Card]) -> Shortage:
        which = numbers(sorted(free, key=lambda card: card.number))
        state = {0: "none is free", 1: f"1 is free: {which}"}.get(len(free))
        fewer = f"{self.spell('num_gpus', len(free))}, or " if free else ""
        them = "them" if wanted > 1 else "one"
        return Shortage(
            f"Asked for {count(wanted)}, but {state or f'{len(free)} are free: {which}'}."
            + listing(card for card in self.inventory.cards if not card.free),
            f"Pass {fewer}{self.spell('wait', True)} to queue for {them}.",
        )

    def refusal(self, problem: str, remedy: str = "", asked: str = "") -> RequestError:
        """What was asked, what exists and what to type."""
        cards, fence = self.inventory.cards, self.inventory.fence
        exists = f"This machine has {count(len(cards))}: {numbers(cards)}."
        if not cards:
            exists = f"{self.absence()[0].upper()}{self.absence()[1:]}."
        elif fence is not None:
            exists = f"CUDA_VISIBLE_DEVICES={fence} leaves {count(len(cards))}, "
            exists += f"which count from 0 within it: {numbers(cards)}."
        if not remedy and self.usable:
            example = self.spell("devices", numbers(self.usable).replace(" ", ""))
            remedy = f"Choose among them, as in {example}, or count them with num_gpus."
        lines = [
            f"Asked for {asked or self.asked}, but {problem}. {exists}{listing(cards)}",
            *self.inventory.warnings,
            self.inventory.obstacle,
            remedy or f"Pass {self.spell('devices', 'cpu')} to run on the CPU.",
        ]
        return RequestError("\n".join(filter(None, lines)))


def _best_first(cards: Sequence[Card]) -> list[Card]:
    """A job's own cards, then by load and memory in use. A missing reading counts as the worst."""

    def rank(card: Card) -> tuple[float, ...]:
        load = 101 if card.load is None else card.load
        memory = 1.01 if card.memory_share is None else round(card.memory_share, 2)
        # Among busy cards, one that has no memory left is no use however idle it is.
        return (not card.own, card.busy and memory > 0.9, load, memory, card.number)

    return sorted(cards, key=rank)
