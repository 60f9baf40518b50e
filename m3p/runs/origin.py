"""Which run and step a model is of. An exported model keeps this, so that its results can say so."""

from pathlib import Path
from typing import Self

from m3p.config.identity import experiment_digest
from m3p.runs.record import RECORD, RunRecord
from m3p.utils.records import Stored

ORIGIN = "origin.json"


class Origin(Stored):
    """origin.json. It holds no path, since a model gets published."""

    format: str = "m3p-origin"
    version: int = 1
    step: int
    seed: int
    experiment: str  # a digest of the run's settings and data, without the seed

    @classmethod
    def of_run(cls, run_dir: Path, step: int) -> Self:
        run = RunRecord.read(run_dir / RECORD)
        return cls(step=step, seed=run.settings["seed"], experiment=experiment_digest(run.settings, run.data))
