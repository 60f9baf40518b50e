"""One page on some runs, side by side."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from m3p.config.settings import flatten
from m3p.objectives.registry import OBJECTIVES, metric_titles
from m3p.reports.charts import Metrics, chart, colour
from m3p.reports.render import render
from m3p.reports.trial import Outcome, Trial
from m3p.runs.record import RECORD, RunRecord, read_metrics
from m3p.utils.errors import UserError

log = logging.getLogger(__name__)

THROUGHPUT = {
    "samples_per_second": "Samples a second",
    "utilisation": "MFU: share of the device's peak",
    "data_wait": "Share of the time spent waiting for data",
    "peak_memory_gb": "Peak memory, GB",
}


@dataclass
class Reported:
    """One run on the page."""

    folder: Path
    colour: str
    record: RunRecord
    metrics: Metrics
    outcome: Outcome | None = None
    error: str | None = None  # why it has no outcome

    def facts(self) -> dict[str, str]:
        start, settings = self.record.starts[-1], self.record.settings
        step = self.metrics[-1]["step"] if self.metrics else 0
        speeds = [line["samples_per_second"] for line in self.metrics]
        losses = [line["val/loss"] for line in self.metrics if line.get("val/loss") is not None]
        return {
            "steps logged": f"{step:,} of {settings['trainer']['max_steps']:,}",
            "hardware": f"{start.ranks} × {start.device}, {start.precision}, {settings['strategy']}",
            "starts": str(len(self.record.starts)),
            "samples a second, median": f"{median(speeds):,.1f}" if speeds else "-",
            "last validation loss": f"{losses[-1]:.3f}" if losses else "-",
        }

    def attempt(self, trial: Trial) -> None:
        """A run with no checkpoint yet, or whose data is elsewhere, still has its curves."""
        log.info("Measuring recall for %s.", self.folder)
        try:
            data = self.record.settings["data"]
            self.outcome = trial.run(self.folder, Path(data["root"] or next(iter(data["sources"].values()))["root"]))
        except UserError as error:
            self.error = str(error)
            log.warning("%s has no recall or examples in the report: %s", self.folder, error)


def _learning_titles(runs: Sequence[Reported]) -> dict[str, str]:
    """By metric. A user's objective is known only by the titles that its run recorded."""
    titles = metric_titles(OBJECTIVES)
    for run in runs:
        titles |= run.record.titles or {}
    titles = {"loss": "Loss", **titles, "mean_recall": "Mean recall"}
    for name in dict.fromkeys(name for run in runs for line in run.metrics for name in line):
        if recall := re.fullmatch(r"val/((?:(\w+)/)?mean_recall(?:/(\w+))?)", name):
            titles[recall[1]] = ", ".join(filter(None, ["Mean recall", recall[2], recall[3]]))
        elif source := re.fullmatch(r"(share|epochs)/(\w+)", name):
            titles[name] = f"{source[1].capitalize()} of {source[2]}"
    return titles


def render_report(folders: Sequence[Path], trial: Trial | None) -> str:
    runs = [
        Reported(folder, colour(number), RunRecord.read(folder / RECORD), read_metrics(folder))
        for number, folder in enumerate(folders)
    ]
    if trial:
        for run in runs:
            run.attempt(trial)
    metrics, facts = [run.metrics for run in runs], [run.facts() for run in runs]
    settings = [flatten(run.record.settings) for run in runs]
    values = {key: [each.get(key) for each in settings] for one in settings for key in one if key != "run_dir"}
    return render(
        "report.html",
        runs=runs,
        facts={name: [each[name] for each in facts] for name in facts[0]},
        differences={key: row for key, row in values.items() if row.count(row[0]) < len(row)},
        learning={title: image for name, title in _learning_titles(runs).items() if (image := chart(metrics, name))},
        throughput={title: image for name, title in THROUGHPUT.items() if (image := chart(metrics, name, True))},
        languages=sorted({code for run in runs if run.outcome for code in run.outcome.results.languages}),
        trial=trial,
    )
