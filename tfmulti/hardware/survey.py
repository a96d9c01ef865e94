"""Take stock of this machine's cards, as any process here would find them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from tfmulti.hardware import cuda, numbering, nvml
from tfmulti.hardware.cards import Card, Inventory

FENCE = "CUDA_VISIBLE_DEVICES"


def read_cards() -> tuple[tuple[Card, ...], tuple[str, ...]]:
    """NVML's cards, and a warning if it is installed but broken."""
    try:
        return nvml.read(), ()
    except nvml.NvmlError as error:
        return (), (f"{error} Type `tfmulti doctor` for the cause.",)


def in_cuda_order(cards: Sequence[Card], exact: bool) -> list[Card]:
    """`exact` asks the driver where the cards differ, which can take a second."""
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    mixed = len({numbering.model(card) for card in cards if card.uuid}) > 1
    known = cuda.unfenced_order() if exact and mixed and not by_bus else ()
    return numbering.cuda_order(cards, by_bus, known)


def has_numbers(fence: str | None) -> bool:
    return bool(re.search(r"(^|,)\s*\+?[0-9]", fence or ""))


def survey(*, exact_ordinals: bool = False) -> Inventory:
    """The cards inside CUDA_VISIBLE_DEVICES and their readings, without their claims."""
    cards, warnings = read_cards()
    fence = os.environ.get(FENCE)
    ordered = in_cuda_order(cards, exact=exact_ordinals or has_numbers(fence))
    found = numbering.inventory(cards, ordered, fence)
    nameless = "the driver gives no UUID for it"
    listed = [c if c.uuid or c.unusable else replace(c, unusable=nameless) for c in found.cards]
    return replace(found, cards=tuple(listed), warnings=(*warnings, *found.warnings))
