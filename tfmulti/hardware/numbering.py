"""How CUDA's numbers map to NVML's cards. Pure functions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tfmulti.hardware.cards import Card, Inventory


def cuda_order(cards: Sequence[Card], by_bus: bool, known: Sequence[str] = ()) -> list[Card]:
    """The cards as CUDA counts them with no fence: fastest first, unless told to go by bus.

    `known` is the driver's own answer. Without it, newer and larger cards are taken to be faster.
    """
    reachable = [card for card in cards if card.uuid or not card.unusable]
    if by_bus:
        return reachable
    if known:
        rank = {uuid: place for place, uuid in enumerate(known)}
        return sorted(reachable, key=lambda card: rank.get(card.uuid[4:], len(rank)))
    speed: dict[str, tuple[tuple[int, int], int]] = {}
    for card in reachable:
        speed.setdefault(model(card), (card.capability or (0, 0), card.memory_total or 0))
    return sorted(reachable, key=lambda card: speed[model(card)], reverse=True)


def model(card: Card) -> str:
    return card.name.partition(" MIG ")[0]


def with_uuid(cards: Sequence[Card], start: str) -> list[Card]:
    """The cards whose UUID starts so. A MIG card's own UUID stands for its first instance."""
    found: dict[str, Card] = {}
    for card in cards:
        for uuid in (card.uuid, card.parent):
            if uuid.lower().startswith(start.lower()):
                found.setdefault(uuid, card)
    return list(found.values())


def fenced(ordered: Sequence[Card], fence: str | None) -> tuple[list[Card], str]:
    """The cards that CUDA_VISIBLE_DEVICES lets through, in its order, and what is wrong with it."""
    if fence is None:
        return list(ordered), ""
    whole = [
        card for i, card in enumerate(ordered) if i == 0 or card.index != ordered[i - 1].index
    ]  # the instances of a MIG card share one number
    cards: list[Card] = []
    for entry in map(str.strip, fence.split(",")):
        matches: Sequence[Card] = ()
        if digits := re.match(r"\+?[0-9]{1,9}", entry):  # CUDA ignores what follows the digits
            matches = whole[int(digits[0]) :][:1]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = with_uuid(ordered, entry)
            if not matches and entry.startswith("MIG-"):
                matches = _unlisted_instance(ordered, entry)
        if len(matches) != 1:
            deliberate = entry in ("", "-1", "NoDevFiles")  # the last is Slurm's way to say none
            return cards, "" if deliberate else f"CUDA stops reading it at {entry!r}"
        if matches[0] in cards:
            return [], f"it repeats {entry}, so CUDA hides every card"
        cards.append(matches[0])
    return cards, ""


def _unlisted_instance(cards: Sequence[Card], entry: str) -> list[Card]:
    """A MIG instance that NVML does not list by this name, such as `MIG-GPU-<uuid>/1/0`."""
    parents = with_uuid(cards, entry.removeprefix("MIG-").partition("/")[0])
    index, name = (parents[0].index, model(parents[0])) if parents else (0, "GPU")
    return [Card(index, entry, f"{name} MIG instance", monitored=False)]


def inventory(cards: Sequence[Card], ordered: Sequence[Card], fence: str | None) -> Inventory:
    """The cards inside the fence, numbered as users type them and as CUDA will."""
    inside, fault = fenced(ordered, fence)
    warnings = (f"CUDA_VISIBLE_DEVICES is {fence!r}, and {fault}.",) if fault and cards else ()
    return numbered(cards, inside if cards else [], fence, warnings)


def numbered(
    cards: Sequence[Card], inside: Sequence[Card], fence: str | None, warnings: tuple[str, ...]
) -> Inventory:
    if fence is None:
        listed = [replace(c, ordinal=inside.index(c) if c in inside else None) for c in cards]
        return Inventory(tuple(listed), warnings=warnings)
    listed = [replace(card, number=place, ordinal=place) for place, card in enumerate(inside)]
    hidden = tuple(card for card in cards if card not in inside)
    return Inventory(tuple(listed), fence, hidden, warnings=warnings)


def by_name(guess: Sequence[Card], names: Mapping[int, str], cards: Sequence[Card]) -> list[Card]:
    """Correct a guess at CUDA's list by the model names that TensorFlow gives for its numbers.

    Cards of one model are equally fast, so they keep their order on the bus.
    """
    if all(names.get(place, card.name) == card.name for place, card in enumerate(guess)):
        return list(guess)
    spare = [*guess, *(card for card in cards if card not in guess)]
    named: dict[int, Card] = {}
    for place, name in sorted(names.items()):
        card = next((card for card in spare if card.name == name), None)
        if card is None:
            return list(guess)
        spare.remove(card)
        named[place] = card
    return [named.get(place) or spare.pop(0) for place in range(len(guess))]
