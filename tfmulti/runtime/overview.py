"""Tell the user which devices a scope has: in one line, or as a table in a notebook."""

import dataclasses

from tfmulti import tables
from tfmulti.devices.group import Group
from tfmulti.log import logger
from tfmulti.runtime.placement import Placement
from tfmulti.tables import Table, Tabular


@dataclasses.dataclass(frozen=True)
class Overview(Tabular):
    """Which processor is behind each of a scope's devices."""

    placement: Placement
    line: str

    def table(self) -> Table:
        gpus, devices = self.placement.plan.gpus, self.placement.devices
        rows = []
        for replica, device in enumerate(devices):
            gpu = gpus[replica * len(gpus) // len(devices)] if gpus else None
            what = f"GPU {gpu.number}: {gpu.name}" if gpu else "CPU"
            what += " (shared)" if self.placement.shared else ""
            row = (replica, device.removeprefix("/device:"), what)
            rows.append((*row, gpu.memory) if gpu else row)
        headings = ("Replica", "Device", "Processor", "Memory in use")[: len(rows[0])]
        return Table(headings, rows, right=("Replica", "Memory in use"), title=self.line)


class _Announcer:
    """Remembers what the last scope said, so that a scope like it says nothing."""

    def __init__(self) -> None:
        self._last: object = None

    def announce(self, placement: Placement, group: Group) -> None:
        """Say what was chosen. In a notebook, each cell that opens a scope shows it again."""
        notes, shell = _notes(group), tables.notebook()
        # The reason for a choice is left out, since it changes with the load on the other GPUs.
        said = (placement.devices, placement.plan.uuids, notes, shell and shell.execution_count)
        if said == self._last:
            return
        self._last = said
        line = "; ".join([placement.summary, *notes]) + "."
        if not tables.display(Overview(placement, line)):
            logger.info("%s", line)


announce = _Announcer().announce


def _notes(group: Group) -> list[str]:
    settings = group.settings
    notes = [settings.dtype] if settings.dtype else []
    if group.workers > 1:
        notes.append(f"worker {group.worker} of {group.workers}")
    if group.replicas > 1:
        notes.append(f"all_reduce={group.all_reduce}")
        if settings.shard != "none":
            notes.append(f"shard={settings.shard}")
        if not settings.sync_batch_norm:
            notes.append("batch norm per device")
    if settings.xla != "auto":
        notes.append(f"xla={settings.xla}")
    return notes
