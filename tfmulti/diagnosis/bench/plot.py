"""Draw a benchmark's speed-ups against the ideal line."""

import importlib.util
import os
from pathlib import Path

from tfmulti.diagnosis.bench.scaling import Scaling
from tfmulti.errors import Error, RequestError


def check(path: Path) -> None:
    """Refuse, before anything is measured, a plot that could not be written."""
    if path.suffix.lower() not in (".png", ".svg"):
        raise RequestError(f"--plot takes a .png or .svg file, not {str(path)!r}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise RequestError(f"Cannot write {path}. Name a file in a folder that you can write to.")
    if importlib.util.find_spec("matplotlib") is None:
        raise RequestError("--plot needs matplotlib. Type: pip install matplotlib")


def draw(scaling: Scaling, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    gains, speeds = figure.subplots(1, 2)
    counts = sorted({point.devices for point in scaling.points})
    gains.plot(counts, counts, color="0.5", linestyle=":", label="ideal")
    for index, size in enumerate(scaling.sizes):
        points = scaling.at(size)
        for source, line, marker in (("real", "-", "o"), ("replayed", "--", "x")):
            for axes, name in ((gains, "speedup"), (speeds, "examples_per_second")):
                figures = [scaling.figures(point, source)[name] for point in points]
                axes.errorbar(
                    [point.devices for point in points],
                    [measured.value for measured in figures],
                    [measured.spread for measured in figures],
                    color=f"C{index}",
                    linestyle=line,
                    marker=marker,
                    capsize=3,
                    label=f"batch {size}, {source} input",
                )
    for axes, label in ((gains, "Speed-up over one device"), (speeds, "Examples a second")):
        axes.set(xlabel="Devices", ylabel=label, xticks=counts, ylim=(0, None))
        axes.grid(alpha=0.25)
    speeds.yaxis.set_major_formatter("{x:,.0f}")
    figure.legend(*gains.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"{Path(scaling.script).name} on {scaling.label}", parse_math=False)
    try:
        figure.savefig(path, dpi=100)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from None
