"""Consoles and tables that show every string as text, never as markup."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tfmulti.hardware.gpus import printable


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 1_000_000  # in a file or a pipe, a row stays on one line
    return made


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style=style)


def table(*headings: str, right: Iterable[str] = (), wrap: Iterable[str] = ()) -> Table:
    """On a narrow terminal only the columns in `wrap` give way, and they lose no text."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        made.add_column(
            heading,
            justify="right" if heading in right else "left",
            no_wrap=heading not in wrap,
            overflow="fold",
        )
    return made


def show(made: Table, on: Console) -> None:
    if on.is_terminal:
        on.print(made)
        return
    for line in on.render_lines(made, pad=False):
        text = "".join(segment.text for segment in line).rstrip()
        on.file.write(text.encode(on.encoding, "backslashreplace").decode(on.encoding) + "\n")
