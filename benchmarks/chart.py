"""Draws the first table of docs/benchmarks.md, with a bar for each of its rows: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

_DOCS = Path(__file__).parents[1] / "docs"
_INCHES_PER_BAR = 0.3


def main() -> None:
    table = re.findall(r"(?:^\|.*\n)+", (_DOCS / "benchmarks.md").read_text(), re.MULTILINE)[0]
    cells = [line.strip("|").split("|") for line in table.splitlines()[2:]]
    seconds = {row[0].strip(" *"): float(row[1].split()[0]) for row in cells}
    figure = Figure(figsize=(7, 0.9 + _INCHES_PER_BAR * len(seconds)), layout="constrained")
    axes = figure.subplots()
    colours = ["#d9541e" if way == "This product" else "#9aa5b1" for way in seconds]
    axes.bar_label(axes.barh(list(seconds), list(seconds.values()), color=colours), fmt="%.0f s", padding=3)
    axes.invert_yaxis()
    axes.set_title("Best page per URL on 40 GB of HTML, two cores", loc="left")
    axes.set_xlabel("Seconds for the whole process")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_DOCS / "benchmarks.png", dpi=110)


if __name__ == "__main__":
    main()
