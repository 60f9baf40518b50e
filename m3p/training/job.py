"""A pretraining or fine-tuning job from start to stop: claim the folder, find where it left off, and train on."""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from m3p.config.settings import Settings
from m3p.distributed.context import DistributedContext, init_distributed
from m3p.distributed.preemption import StopRequest
from m3p.distributed.ranks import RankInfo
from m3p.objectives.registry import metric_titles
from m3p.retrieval.training_photos import record_training_photos
from m3p.runs.checkpoints import Checkpoint
from m3p.training.recall_sets import refuse_trained_photos
from m3p.training.resume import stopping_rule
from m3p.training.run import Run
from m3p.training.setup import Experiment, Setup
from m3p.utils.hardware import choose_accelerator, device_name
from m3p.utils.imports import heavy_imports

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    """How a job ended."""

    step: int  # which is saved
    stopped_by: signal.Signals | None = None


@contextmanager
def open_job(settings: Settings, rank_info: RankInfo) -> Iterator[tuple[Run, Experiment, DistributedContext]]:
    """Joins the ranks, and checks the settings and the data against the run folder, which it does not change."""
    trainer, needs_group = settings.trainer, settings.strategy != "ddp"
    with init_distributed(
        rank_info, trainer.timeout_minutes, needs_group, choose_accelerator(trainer.accelerator)
    ) as distributed:
        run = distributed.on_main(lambda: Run(settings))
        with distributed.together():
            experiment = Experiment.open(run.settings, run.parts)
            run.check_data(experiment.fingerprint())
        yield run, experiment, distributed


def run_job(settings: Settings, rank_info: RankInfo, stop: StopRequest) -> Ending:
    """Trains until the last step or a signal. Every rank calls it."""
    with open_job(settings, rank_info) as (run, experiment, distributed), ExitStack() as held:
        distributed.on_main(lambda: held.enter_context(run.lock()))
        checkpoint = distributed.on_main(run.resume_point)
        done = checkpoint.step if checkpoint else 0
        if checkpoint and distributed.on_main(lambda: _has_finished(run, checkpoint)):
            return Ending(done)

        log.info("Resuming %s from step %d." if checkpoint else "Starting %s from step %d.", run.folder, done)
        setup = Setup.load(experiment, run, checkpoint, distributed)
        with heavy_imports():  # only now, as Lightning takes seconds and every refusal above can do without
            from m3p.training.fit import fit, user_callbacks
        with distributed.together():
            callbacks = user_callbacks(run.settings)
        distributed.on_main(lambda: _begin(run, setup, done))
        return Ending(*fit(setup, callbacks, stop, checkpoint))


def _has_finished(run: Run, checkpoint: Checkpoint) -> bool:
    if checkpoint.step >= run.settings.trainer.max_steps:
        log.info("%s has finished, at step %d. To go on, raise trainer.max_steps.", run.folder, checkpoint.step)
    elif checkpoint.state().stopped_under == stopping_rule(run.settings):
        advice = "To go on, change trainer.callbacks or trainer.max_steps."
        log.info("%s has finished, as a callback stopped it at step %d. %s", run.folder, checkpoint.step, advice)
    else:
        return False
    return True


def _begin(run: Run, setup: Setup, step: int) -> None:
    distributed, corpus = setup.distributed, setup.experiment.corpus
    device = device_name(distributed.device)
    start = run.new_start(step, distributed.world_size, device, setup.precision, setup.per_device)
    titles = metric_titles({objective.name: objective for objective in setup.experiment.objectives})
    facts = {
        "titles": titles,
        "streams": corpus.summaries(),
        "languages": corpus.all_languages(),
        "new_weights": setup.new_weights,
    }
    card, init = (setup.init.card(), setup.init.folder) if setup.init else (None, None)
    run.begin(start, corpus.sources.parts(), card, data=setup.experiment.fingerprint(), **facts)
    record_training_photos(run.folder, corpus.training_captions(), init)
    refuse_trained_photos(setup.experiment.recall_sets, run.settings, run.folder)
