"""What a run's folder says of it: its record, its metrics, and which checkpoint stands for it."""

import json
from pathlib import Path
from typing import Any

from m3p.runs.checkpoints import Checkpoint, Checkpoints
from m3p.utils.errors import UserError
from m3p.utils.records import Record, Stored, added_later

RECORD, METRICS, TENSORBOARD = "run.json", "metrics.jsonl", "tensorboard"
INIT_CARD = "init-card.md"


class Start(Record):
    """One start or resume of a run."""

    time: str
    from_step: int
    ranks: int
    device: str
    precision: str
    per_device: int | None = added_later()  # what `batch.per_device` came to
    slurm_job: str | None
    changed: list[str]
    packages: dict[str, str]


class RunRecord(Stored):
    """run.json."""

    format: str = "m3p-run"
    version: int = 2
    settings: dict[str, Any]
    data: dict[str, str]  # a digest of each part in use
    parts: list[str] | None = added_later()  # all that the data set had at the first start
    init: str | None = added_later()  # a digest of the starting model, if that was a folder
    titles: dict[str, str] | None = added_later()  # of its objectives' metrics, so a report need not import them
    streams: dict[str, str] | None = added_later()  # each one's summary, for the model's card
    languages: list[str] | None = added_later()  # all that it trains on
    new_weights: list[str] | None = added_later()  # those that the starting model lacked
    starts: list[Start]


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """The whole lines, as the run may be writing another."""
    path = run_dir / METRICS
    try:
        return list(map(json.loads, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from None


def find_checkpoint(run_dir: Path, step: int | None) -> Checkpoint:
    """A checkpoint whose model is whole: that of `step`, else the best by validation recall, else the newest."""
    RunRecord.read(run_dir / RECORD)
    checkpoints = Checkpoints(run_dir)
    if step is None:
        if chosen := checkpoints.best_valid() or checkpoints.newest_valid(model_only=True):
            return chosen
        raise UserError(f"{run_dir} has no checkpoint yet.")
    by_step = {checkpoint.step: checkpoint for checkpoint in checkpoints.all()}
    if step not in by_step:
        raise UserError(f"{run_dir} has no checkpoint of step {step}, only of {list(by_step)}.")
    if damage := by_step[step].damage(model_only=True):
        raise UserError(f"The checkpoint of step {step} is damaged: {damage}")
    return by_step[step]
