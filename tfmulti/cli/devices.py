"""`tfmulti devices`."""

import argparse
import dataclasses
import json

from tfmulti.errors import Error
from tfmulti.hardware import reservation, survey
from tfmulti.hardware.cards import Card, Inventory
from tfmulti.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    inventory = survey.survey(exact_ordinals=True)
    try:
        inventory = reservation.with_holders(inventory)
    except Error as error:
        warnings = (*inventory.warnings, f"Claims are not shown. {error}")
        inventory = dataclasses.replace(inventory, warnings=warnings)
    cards = sorted((*inventory.cards, *inventory.hidden), key=lambda card: card.index)
    if arguments.json:
        report = {
            "cards": [_record(card, card not in inventory.hidden) for card in cards],
            "cuda_visible_devices": inventory.fence,
            "warnings": inventory.warnings,
        }
        print(json.dumps(report, indent=2))
        return 0
    for warning in inventory.warnings:
        logger.warning("%s", warning)
    if cards:
        _print_table(cards, inventory)
    else:
        print("No NVIDIA GPU was found. If this machine has one, type `tfmulti doctor`.")
    return 0


def _tensorflow_name(card: Card) -> str | None:
    return None if card.ordinal is None else f"GPU:{card.ordinal}"


def _record(card: Card, visible: bool) -> dict[str, object]:
    return {
        "index": card.index,
        "uuid": card.uuid or None,
        "name": card.name,
        "visible": visible,
        "number": card.number if visible else None,
        "tensorflow": _tensorflow_name(card),
        "load": card.load,
        "memory_used": card.memory_used,
        "memory_total": card.memory_total,
        "free": card.free and not card.holder,
        "state": card.state,
        "claimed_by": dataclasses.asdict(card.holder) if card.holder else None,
        "processes": [dataclasses.asdict(process) for process in card.processes],
    }


def _print_table(cards: list[Card], inventory: Inventory) -> None:
    from tfmulti.cli import display  # rich is slow to import, and --json does without

    headings = ("GPU", "TensorFlow", "Name", "UUID", "Memory", "Load", "State")
    table = display.table(*headings, right=("GPU", "Memory", "Load"), wrap=("Name", "State"))
    for card in cards:
        state = "busy" if card.state.startswith("busy") else card.state
        if card.processes:
            state += f", used by {', '.join(map(str, card.processes))}"
        cells = (
            card.index,
            _tensorflow_name(card) or "hidden",
            card.name.removeprefix("NVIDIA "),
            card.uuid[:12],
            card.memory.replace(" of ", "/"),
            "unknown" if card.load is None else f"{card.load}%",
        )
        colour = "green" if card.free else "yellow"
        table.add_row(*map(display.plain, cells), display.plain(state, colour))
    console = display.console()
    display.show(table, console)
    if inventory.fence is None:
        note = "--devices takes the numbers under GPU, which are nvidia-smi's."
    else:
        note = f"CUDA_VISIBLE_DEVICES={inventory.fence}, so --devices takes TensorFlow's numbers."
    console.print(display.plain(note, "dim"))
