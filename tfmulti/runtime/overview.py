"""The device plan as a table, for notebooks."""

import dataclasses

from tfmulti import tables
from tfmulti.runtime.placement import Placement
from tfmulti.tables import Table, Tabular

_shown: tuple[str, int] | None = None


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
            what += " (shared)" * self.placement.shared
            row = (replica, device.removeprefix("/device:"), what)
            rows.append((*row, gpu.memory) if gpu else row)
        headings = ("Replica", "Device", "Processor", "Memory in use")[: len(rows[0])]
        return Table(headings, rows, right=("Replica", "Memory in use"), title=self.line)


def show(placement: Placement, line: str) -> bool:
    """Show the plan once in each cell that opens it. False if there is no notebook."""
    global _shown
    shell = tables.notebook()
    if shell and _shown != (line, shell.execution_count):
        _shown = (line, shell.execution_count)
        tables.display(Overview(placement, line))
    return bool(shell)
