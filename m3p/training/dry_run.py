"""`--dry-run`: a few real steps in a scratch folder, and from them the cost of the whole run."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pytorch_lightning import Callback

from m3p.config.compose import with_changes
from m3p.config.settings import Settings
from m3p.distributed.preemption import StopRequest
from m3p.distributed.ranks import RankInfo
from m3p.objectives.registry import build_objectives
from m3p.runs.record import read_metrics
from m3p.training.fit import fit, user_callbacks
from m3p.training.job import open_job
from m3p.training.setup import Setup
from m3p.utils.errors import UserError
from m3p.utils.hardware import device_name
from m3p.utils.tables import table

WARM_UP_STEPS, TIMED_STEPS = 3, 5


@dataclass(frozen=True)
class Estimate:
    """What a dry run measured, and what follows for the steps that the run has left."""

    hardware: str
    per_device: int
    peak_memory_gb: float
    step_seconds: float
    data_wait: float
    steps: int
    hours: float
    checkpoint_gb: float
    disk_gb: float
    free_gb: float

    def table(self) -> str:
        short = "" if self.disk_gb <= self.free_gb else ", which is too little"
        rows = [
            ("hardware", self.hardware),
            ("batch.per_device", str(self.per_device)),
            ("peak memory", f"{self.peak_memory_gb:.2f} GB on the fullest rank"),
            ("step time", f"{self.step_seconds:.3f} s"),
            ("data wait", f"{self.data_wait:.1%} of that"),
            ("whole run", f"{_figure(self.hours)} hours for {self.steps:,} steps, with validation"),
            ("disk", f"{_figure(self.disk_gb)} GB at most, at {_figure(self.checkpoint_gb)} GB a checkpoint"),
            ("free in run_dir", f"{self.free_gb:.2f} GB{short}"),
        ]
        return table(rows, left=(0, 1))


def _figure(value: float) -> str:
    """To three significant digits, so that a small run does not read as 0."""
    return np.format_float_positional(value, 3, fractional=False, trim="-")


class _ValidationTimer(Callback):
    """The latest validation's seconds: for its losses, and for the rest, which is recall."""

    losses = rest = _started = 0.0

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._started = time.perf_counter()

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.losses = time.perf_counter() - self._started

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.rest = time.perf_counter() - self._started - self.losses


def dry_run(settings: Settings, rank_info: RankInfo, stop: StopRequest) -> Estimate | None:
    """Every rank calls it, and the main one gets the estimate. It writes nothing in `run_dir`."""
    with open_job(settings, rank_info) as (run, experiment, distributed), TemporaryDirectory(prefix="m3p-") as scratch:
        checkpoint = distributed.on_main(run.checkpoints.newest_valid)
        trial = _trial_settings(run.settings, scratch)
        experiment = replace(experiment, settings=trial, objectives=build_objectives(trial))
        setup = Setup.load(experiment, run, checkpoint, distributed)
        setup = replace(setup, training=replace(setup.training, objectives=experiment.objectives))
        checkpoint_bytes = sum(each.numel() * (12 if each.requires_grad else 4) for each in setup.model.parameters())
        with distributed.together():
            callbacks = [*user_callbacks(run.settings), timer := _ValidationTimer()]
        fit(setup, callbacks, stop, checkpoint=None, save=False)
        if not distributed.is_main:
            return None
        timed = read_metrics(Path(scratch))[WARM_UP_STEPS:]
    if not timed:
        raise UserError("The dry run was stopped before it had timed a step.")
    return _estimate(run.settings, setup, timed, timer, checkpoint.step if checkpoint else 0, checkpoint_bytes)


def _trial_settings(settings: Settings, scratch: str) -> Settings:
    batch, validation = settings.batch, settings.validation
    changes = {
        "run_dir": scratch,
        "logger": "tensorboard",
        "trainer.max_steps": WARM_UP_STEPS + TIMED_STEPS,
        "optim.decay_steps": None,
        "trainer.log_every_n_steps": 1,
        "trainer.profiler": None,
        "validation.pairs": min(validation.pairs, batch.pairs),
        "validation.texts": min(validation.texts, batch.texts),
    }
    if settings.data.hard_negatives.after_steps < settings.trainer.max_steps:
        changes["data.hard_negatives.after_steps"] = 0  # they slow down the steps of most of the run
    return with_changes(settings, changes)


def _estimate(
    settings: Settings, setup: Setup, timed: Sequence[dict[str, Any]], timer: _ValidationTimer, done: int, size: int
) -> Estimate:
    last, distributed = settings.trainer.max_steps, setup.distributed
    step_seconds = sum(setup.experiment.corpus.batch_sizes.values()) / median(
        line["samples_per_second"] for line in timed
    )
    steps, validating = max(0, last - done), 0.0
    if setup.validation:
        # The trial validated on fewer samples. Pairs take most of the time, where there are any.
        name = "pairs" if "pairs" in setup.validation.streams else "texts"
        available = len(setup.validation.streams.get(name) or next(iter(setup.validation.streams.values())))
        full, tried = (min(available, getattr(each.validation, name)) for each in (settings, setup.experiment.settings))
        validating = (steps // settings.validation.every_steps + 2) * (timer.losses * full / tried + timer.rest)

    # Besides `keep`: the one being written, the best, and the milestones.
    kept = (
        settings.checkpoint.keep
        + 1
        + any(each.selects_best for each in setup.experiment.recall_sets)
        + last // (settings.checkpoint.keep_every or 2**31)
    )
    folder = settings.run_dir.resolve()
    devices = f"{distributed.world_size} x {device_name(distributed.device)}"
    return Estimate(
        hardware=f"{devices}, {setup.precision}, {settings.strategy}",
        per_device=setup.per_device,
        peak_memory_gb=timed[-1]["peak_memory_gb"],
        step_seconds=step_seconds,
        data_wait=median(line["data_wait"] for line in timed),
        steps=steps,
        hours=(steps * step_seconds + validating) / 3600,
        checkpoint_gb=size / 1e9,
        disk_gb=kept * size / 1e9,
        free_gb=shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free / 1e9,
    )
