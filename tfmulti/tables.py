"""Tables that print as text, and show as HTML in a notebook. Every cell stays text."""

import dataclasses
import html
import sys
from collections.abc import Collection, Sequence
from typing import Protocol

from tfmulti.hardware.gpus import printable


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows under headings, with lines above and below them."""

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    right: Collection[str] = ()  # the headings of the columns that hold numbers
    title: str = ""
    notes: Sequence[str] = ()

    def text(self) -> str:
        from rich.cells import cell_len  # rich is slow to import

        grid = [[printable(str(cell)) for cell in row] for row in (self.headings, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]

        def line(row: Sequence[str]) -> str:
            gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
            cells = zip(self.headings, row, gaps, strict=True)
            return "  ".join(g + c if h in self.right else c + g for h, c, g in cells).rstrip()

        lines = [printable(self.title), *map(line, grid if self.rows else ())]
        return "\n".join(filter(None, [*lines, *map(printable, self.notes)]))

    def html(self) -> str:
        def line(tag: str, row: Sequence[object]) -> str:
            sides = ("right" if heading in self.right else "left" for heading in self.headings)
            cells = (
                f'<{tag} style="text-align: {side}">{_escaped(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        title = f"<p><b>{_escaped(self.title)}</b></p>" if self.title else ""
        body = "".join(line("td", row) for row in self.rows)
        table = f"<table><thead>{line('th', self.headings)}</thead><tbody>{body}</tbody></table>"
        notes = "".join(f"<p>{_escaped(note)}</p>" for note in self.notes)
        # The classes keep Jupyter from reading dollar signs as mathematics.
        shown = table if body else ""
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{shown}{notes}</div>'


class _Printer(Protocol):
    """IPython's pretty printer."""

    def text(self, text: str, /) -> None: ...


class _Shell(Protocol):
    """IPython's shell."""

    execution_count: int  # the number of the running cell


class Tabular:
    """Gives `str()` and notebook display to a class that has `table()`."""

    def table(self) -> Table:
        raise NotImplementedError

    def __str__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()

    def _repr_pretty_(self, printer: _Printer, cycle: bool) -> None:
        printer.text(str(self))


def notebook() -> _Shell | None:
    """The IPython shell, if this process is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def display(shown: Tabular) -> bool:
    """Show a table under the running cell. False if there is no notebook."""
    if notebook():
        sys.modules["IPython.display"].display(shown)
    return bool(notebook())


def _escaped(value: object) -> str:
    return html.escape(printable(str(value)))
