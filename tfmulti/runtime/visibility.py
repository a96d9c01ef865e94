"""Match the machine's cards with the GPUs that TensorFlow has in this process."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import psutil
import tensorflow as tf

from tfmulti.hardware import cuda, numbering, survey
from tfmulti.hardware.cards import Card, Inventory, count

RESTART = (
    "Move `tfmulti.scope()` above the first use of TensorFlow (making a layer, a tensor or a "
    "dataset, or listing logical or local devices), and ask for the most devices in the first "
    "scope. In a notebook, restart the kernel first."
)
_REMEDIES = {
    "TensorFlow does not list it": (
        "TensorFlow leaves out a card that is too old for it or far smaller than the others, and "
        "uses only one MIG instance. Type `tfmulti doctor` for the cause."
    ),
    "TensorFlow would open another card in its place": (
        "TensorFlow miscounts the cards that follow one that it leaves out. Hide that one with "
        "CUDA_VISIBLE_DEVICES, or start the script with `tfmulti run --devices LIST --`."
    ),
    "TensorFlow read CUDA_VISIBLE_DEVICES before it was changed": (
        "CUDA_VISIBLE_DEVICES was set too late. Set it above `import tensorflow` and "
        "`import keras`, or in the shell. In a notebook, restart the kernel first."
    ),
    "TensorFlow started without it": f"TensorFlow has already fixed its devices. {RESTART}",
    "tf.config.set_visible_devices hides it": (
        "Remove the call to tf.config.set_visible_devices: the scope hides the cards it leaves."
    ),
}
_UNLISTED, _MISCOUNTED, _LATE, _STARTED, _HIDDEN = _REMEDIES


def physical_gpus() -> dict[int, Any]:
    """TensorFlow's GPUs by CUDA's number, which is in their names and can have gaps."""
    gpus = tf.config.list_physical_devices("GPU")
    return {int(gpu.name.rpartition(":")[2]): gpu for gpu in gpus}


def contexts() -> set[int]:
    """The CUDA numbers of the cards that this process has already opened."""
    if driver := cuda.devices():
        return {ordinal for ordinal, device in enumerate(driver) if device.active}
    return {
        card.ordinal
        for card in _matched(physical_gpus()).cards
        if card.ordinal is not None and any(p.pid == os.getpid() for p in card.processes)
    }


def inventory(visible: Sequence[Any], started: bool, own: Collection[int]) -> Inventory:
    """The cards, with those marked that TensorFlow cannot give this process.

    `visible` are the physical GPUs that it may use, and `own` the CUDA numbers of those it holds.
    """
    gpus = physical_gpus()
    found = _matched(gpus)
    driver = cuda.devices() if gpus else ()
    cards = []
    for card in found.cards:
        if card.ordinal is not None and card.ordinal in gpus and not card.unusable:
            gpu = gpus[card.ordinal]
            opened = card.ordinal < len(driver) and driver[card.ordinal].active
            card = _without_this_process(card, filled=opened and not _grows(gpu))
            hidden = "" if gpu in visible else _STARTED if started else _HIDDEN
            if list(gpus.values()).index(gpu) != card.ordinal:
                hidden = _MISCOUNTED  # it hands CUDA the place in its list, and not the number
            card = replace(card, own=card.ordinal in own, unusable=hidden)
        cards.append(card)
    causes = dict.fromkeys(card.unusable for card in cards)
    obstacle = " ".join(_REMEDIES[cause] for cause in causes if cause in _REMEDIES)
    if cards and not gpus and _LATE not in causes:
        cause = "Its CUDA libraries did not load, or do not fit the driver"
        if not tf.test.is_built_with_cuda():
            cause = "This TensorFlow was built without CUDA"
        obstacle = (
            f"The driver shows {count(len(cards))}, but TensorFlow sees none. {cause}. "
            "Type `pip install 'tensorflow[and-cuda]'`, and `tfmulti doctor` if that does not help."
        )
    return replace(found, cards=tuple(cards), obstacle=obstacle)


def _grows(gpu: Any) -> bool:
    forced = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
    return forced or bool(tf.config.experimental.get_memory_growth(gpu))


def _without_this_process(card: Card, filled: bool) -> Card:
    """Once TensorFlow has started it shows in the readings, and must not make a card look busy."""
    mine = [process for process in card.processes if process.pid == os.getpid()]
    others = tuple(process for process in card.processes if process not in mine)
    if mine and mine[0].memory is not None and card.memory_used is not None:
        used = max(card.memory_used - mine[0].memory, 0)
        return replace(card, processes=others, memory_used=used, load=card.load if others else 0)
    if mine or filled:  # in a container, NVML does not know this process by its pid
        return replace(card, processes=others if mine else (), memory_used=None)
    return card


def _matched(gpus: Mapping[int, Any]) -> Inventory:
    """The cards inside CUDA_VISIBLE_DEVICES, each with the number that TensorFlow has for it."""
    cards, warnings = survey.read_cards()
    fence, first_fence = os.environ.get(survey.FENCE), _first_fence()
    ordered = survey.in_cuda_order(cards, exact=survey.has_numbers(fence))
    expected = numbering.inventory(cards, ordered, fence)
    inside = numbering.fenced(ordered, fence)[0] if cards else []
    actual = _from_driver(gpus, cards)
    if gpus and not actual:
        guesses = [inside, numbering.fenced(ordered, first_fence)[0], ordered]
        actual = _guessed(gpus, guesses)
        if actual and (fence is None or survey.has_numbers(fence)):
            unchanged = actual == inside
            actual = numbering.by_name(actual, _names(gpus), ordered)
            inside = actual if unchanged else inside
    if gpus and not (cards and actual):
        return replace(_unmonitored(gpus, fence, first_fence), warnings=warnings)
    if fence is not None and fence == first_fence and actual:
        inside = actual  # CUDA's own reading of the variable beats ours
    found = numbering.numbered(cards, inside, fence, warnings + expected.warnings)
    ordinals = {(actual[ordinal].index, actual[ordinal].uuid): ordinal for ordinal in gpus}
    read = actual or not numbering.fenced(ordered, first_fence)[0]  # else CUDA never loaded
    late = fence != first_fence and read and actual != inside
    matched = []
    for card in found.cards:
        ordinal = ordinals.get((card.index, card.uuid))
        missing = "" if ordinal is not None else _LATE if late else _UNLISTED
        matched.append(replace(card, ordinal=ordinal, unusable=card.unusable or missing))
    return replace(found, cards=tuple(matched))


def _first_fence() -> str | None:
    """CUDA_VISIBLE_DEVICES as it was when this process started."""
    return psutil.Process().environ().get(survey.FENCE)


def _from_driver(gpus: Mapping[int, Any], cards: Sequence[Card]) -> list[Card]:
    by_uuid = {card.uuid[4:]: card for card in cards}
    driver = cuda.devices() if gpus else ()
    if len(driver) <= max(gpus, default=0) or any(d.uuid not in by_uuid for d in driver):
        return []
    return [by_uuid[device.uuid] for device in driver]


def _guessed(gpus: Mapping[int, Any], guesses: Sequence[list[Card]]) -> list[Card]:
    """Where the driver cannot be asked: the first list that is as long as TensorFlow's."""
    size = max(gpus) + 1
    exact = [guess for guess in guesses if len(guess) == size]
    longer = [guess for guess in guesses if len(guess) > size]
    return next(iter(exact + longer), [])


def _names(gpus: Mapping[int, Any]) -> dict[int, str]:
    details = {i: tf.config.experimental.get_device_details(gpu) for i, gpu in gpus.items()}
    return {i: found["device_name"] for i, found in details.items() if "device_name" in found}


def _unmonitored(gpus: Mapping[int, Any], fence: str | None, first_fence: str | None) -> Inventory:
    """Without NVML there is only TensorFlow's list."""
    names, driver = _names(gpus), cuda.devices()
    cards = [
        Card(
            i,
            uuid=f"GPU-{driver[i].uuid}" if i < len(driver) else "",
            name=names.get(i, "GPU"),
            number=i,
            ordinal=i,
            monitored=False,
        )
        for i in gpus
    ]
    if fence is None or first_fence is not None:
        return Inventory(tuple(cards), fence)
    inside, _ = numbering.fenced(cards, fence)
    if len(cards) <= len([entry for entry in fence.split(",") if entry.strip() not in ("", "-1")]):
        return Inventory(tuple(cards), fence)
    # TensorFlow lists more cards than the variable names, so it was set too late to be read.
    renumbered = tuple(replace(card, number=place) for place, card in enumerate(inside))
    return Inventory(renumbered, fence, tuple(card for card in cards if card not in inside))
