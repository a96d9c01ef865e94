"""Draw the plot of docs/performance.md from that page's own table. It measures nothing.

python benchmarks/plot.py
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
TITLES = ("Host CPU time a step, for each GPU", "Peak memory of a GPU")
COLORS = {"MirroredStrategy": "#b0b0b0", "tfmulti": "#1f6fb2"}
_LINE = re.compile(r"^\| (.+?) \| `?(MirroredStrategy|tfmulti)`? \| ([\d.]+)[^|]*\| ([\d.]+)", re.M)


def ratios(page: str) -> dict[str, dict[str, tuple[float, float]]]:
    """Time and memory on 2 GPUs, by model and then by the way it is trained."""
    found: dict[str, dict[str, tuple[float, float]]] = {}
    for model, way, time, memory in _LINE.findall(page):
        found.setdefault(model, {})[way] = float(time), float(memory)
    return found


def main() -> None:
    models = ratios((DOCS / "performance.md").read_text(encoding="utf-8"))
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for offset, (way, color) in zip((-0.2, 0.2), COLORS.items(), strict=True):
            measured = [(i, ways[way]) for i, ways in enumerate(models.values()) if way in ways]
            places = [i + offset for i, _ in measured]
            heights = [pair[column] for _, pair in measured]
            bars = axes.bar(places, heights, 0.38, color=color, label=way)
            axes.bar_label(bars, fmt="%.2f", padding=2, bbox={"color": "white", "pad": 0})
        axes.axhline(1, color="black", linestyle=":", zorder=0, label="Plain Keras on one GPU")
        axes.set(title=TITLES[column], xticks=range(len(models)), xticklabels=list(models))
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Times plain Keras's (lower is better)")
    figure.axes[1].legend(frameon=False)
    figure.suptitle("On 2 simulated GPUs, which compute nothing", fontsize="medium")
    figure.savefig(DOCS / "images" / "overhead.png", dpi=100)


if __name__ == "__main__":
    main()
