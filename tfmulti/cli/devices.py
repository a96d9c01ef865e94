"""`tfmulti devices`."""

import argparse
import dataclasses
import json

from tfmulti.errors import Error
from tfmulti.hardware import reservation, survey
from tfmulti.hardware.gpus import Gpu, Inventory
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
    gpus = sorted((*inventory.gpus, *inventory.hidden), key=lambda gpu: gpu.index)
    if arguments.json:
        report = {
            "cards": [_record(gpu, gpu not in inventory.hidden) for gpu in gpus],
            "cuda_visible_devices": inventory.mask,
            "warnings": inventory.warnings,
        }
        print(json.dumps(report, indent=2))
        return 0
    for warning in inventory.warnings:
        logger.warning("%s", warning)
    if gpus:
        _print_table(gpus, inventory)
    else:
        print("No NVIDIA GPU was found. If this machine has one, type `tfmulti doctor`.")
    return 0


def _tensorflow_name(gpu: Gpu) -> str | None:
    return None if gpu.ordinal is None else f"GPU:{gpu.ordinal}"


def _record(gpu: Gpu, visible: bool) -> dict[str, object]:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid or None,
        "name": gpu.name,
        "visible": visible,
        "number": gpu.number if visible else None,
        "tensorflow": _tensorflow_name(gpu),
        "load": gpu.load,
        "memory_used": gpu.memory_used,
        "memory_total": gpu.memory_total,
        "free": gpu.free and not gpu.holder,
        "state": gpu.state,
        "claimed_by": dataclasses.asdict(gpu.holder) if gpu.holder else None,
        "processes": [dataclasses.asdict(process) for process in gpu.processes],
    }


def _print_table(gpus: list[Gpu], inventory: Inventory) -> None:
    from tfmulti.cli import display  # rich is slow to import, and --json does without

    headings = ("GPU", "TensorFlow", "Name", "UUID", "Memory", "Load", "State")
    table = display.table(*headings, right=("GPU", "Memory", "Load"), wrap=("Name", "State"))
    for gpu in gpus:
        state = "busy" if gpu.state.startswith("busy") else gpu.state
        if gpu.processes:
            state += f", used by {', '.join(map(str, gpu.processes))}"
        cells = (
            gpu.index,
            _tensorflow_name(gpu) or "hidden",
            gpu.name.removeprefix("NVIDIA "),
            gpu.uuid[:12],
            gpu.memory.replace(" of ", "/"),
            "unknown" if gpu.load is None else f"{gpu.load}%",
        )
        colour = "green" if gpu.free else "yellow"
        table.add_row(*map(display.plain, cells), display.plain(state, colour))
    console = display.console()
    display.show(table, console)
    if inventory.mask is None:
        note = "--devices takes the numbers under GPU, which are nvidia-smi's."
    else:
        note = f"CUDA_VISIBLE_DEVICES={inventory.mask}, so --devices takes TensorFlow's numbers."
    console.print(display.plain(note, "dim"))
