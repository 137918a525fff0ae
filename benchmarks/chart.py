"""Draws docs/performance.svg from the tables of docs/performance.md. Run `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"
# A bar's label, and the section, row and column of its figures.
_BARS = [
    ("quaternion, 960 channels", "Hypercomplex layers", "960 channels", "Quaternion"),
    ("quaternion, 192 channels", "Hypercomplex layers", "192 channels", "Quaternion"),
    ("min-plus, max-plus", "Tropical and adder layers", "64 channels", "Basic"),
    ("adder", "Tropical and adder layers", "64 channels", "Adder"),
    ("compound", "Tropical and adder layers", "64 channels", "Compound"),
    ("parallel", "Tropical and adder layers", "64 channels", "Parallel"),
    ("compound by unfolding, compiled", "Beside unfolding", "64 channels", "Formula under `torch.compile`"),
    ("compound by unfolding", "Beside unfolding", "64 channels", "Formula"),
]


def read_ratios(section: str, row: str, column: str) -> list[float]:
    """Return the forward and forward + backward times as multiples of nn.Conv's time."""
    text = PAGE.read_text(encoding="utf-8").partition(f"# {section}")[2]
    header, *rows = (
        [cell.strip() for cell in line.split("|")] for line in re.findall(r"^\|(.*)", text, re.M)
    )
    cell = next(cells for cells in rows if cells[0] == row)[header.index(column)]
    ratios = list(map(float, re.findall(r"[0-9.]+", cell)))
    return [1 / ratio for ratio in ratios] if section.startswith("Hypercomplex") else ratios


def main() -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "frugalconv"})
    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes, ratios = figure.subplots(), [read_ratios(*bar[1:]) for bar in _BARS]
    for index, name in enumerate(("forward", "forward + backward")):
        values = [pair[index] for pair in ratios]
        positions = [position + 0.4 * index - 0.2 for position in range(len(values))]
        bars = axes.barh(positions, [value - 1 for value in values], 0.38, left=1, label=name)
        axes.bar_label(
            bars, [f"{value:.3g}" if value > 10 else f"{value:.2f}" for value in values], padding=3, size=8
        )
    axes.set_yticks(range(len(_BARS)), [bar[0] for bar in _BARS])
    axes.set(
        xscale="log", xlim=(0.25, 1500), xlabel="time ÷ nn.Conv2d's, 3×3 on 2 CPU cores (shorter is faster)"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
