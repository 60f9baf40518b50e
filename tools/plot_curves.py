"""Plot runs' validation curves: python tools/plot_curves.py RUN... --out curves.png"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from m3p.objectives.registry import OBJECTIVES, metric_titles
from m3p.runs.record import read_metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    runs = {run: read_metrics(run) for run in arguments.runs}
    logged = {name for lines in runs.values() for line in lines for name in line}
    curves = {name: title for name, title in metric_titles(OBJECTIVES).items() if f"val/{name}" in logged}
    figure = Figure(figsize=(15, 2.6 * len(arguments.runs)), layout="constrained")
    rows = figure.subplots(len(arguments.runs), len(curves), squeeze=False)
    for run, row in zip(arguments.runs, rows, strict=True):
        lines = runs[run]
        row[0].set_ylabel(run.name, parse_math=False)
        for axes, (name, title) in zip(row, curves.items(), strict=True):
            points = [line for line in lines if f"val/{name}" in line]
            axes.plot([line["step"] for line in points], [line[f"val/{name}"] for line in points], marker=".")
            axes.set(title=title, xlabel="step")
            axes.grid(alpha=0.3)
    figure.savefig(arguments.out, dpi=80)


if __name__ == "__main__":
    main()
