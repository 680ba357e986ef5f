"""Prints Markdown tables, and saves pictures under out/."""

from pathlib import Path

from matplotlib.figure import Figure


def print_table(header, rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [header, *rows]]
    print("", lines[0], "|---" + "|--:" * (len(header) - 1) + "|", *lines[1:], sep="\n")


def panels(columns, rows=1, width=4.6, height=3.5):
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save(figure, script):
    path = Path("out", Path(script).stem + ".png")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"\nSaved {path}")
