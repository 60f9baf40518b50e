"""Putting the module, the loaders, the callbacks and the loggers together under Lightning."""

import logging
import signal
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.callbacks import Checkpoint as LightningCheckpoint
from pytorch_lightning.callbacks import GradientAccumulationScheduler, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from m3p.config.settings import Settings
from m3p.config.targets import instantiate
from m3p.distributed.preemption import StopRequest
from m3p.model.compiling import explaining_the_compiler
from m3p.runs.callback_state import encode_state
from m3p.runs.checkpoints import Checkpoint
from m3p.training.callbacks.blend import BlendWithInit
from m3p.training.callbacks.checkpointer import Checkpointer
from m3p.training.callbacks.divergence import DivergenceGuard
from m3p.training.callbacks.learning_rate import LearningRateSchedule
from m3p.training.callbacks.losses import LossMonitor
from m3p.training.callbacks.metrics_line import MetricsLineWriter
from m3p.training.callbacks.progress import Progress
from m3p.training.callbacks.recall import RecallEvaluator
from m3p.training.callbacks.restore import Restorer
from m3p.training.callbacks.sources import SourceMonitor
from m3p.training.callbacks.speed import SpeedMonitor
from m3p.training.callbacks.stopping import StopCoordinator
from m3p.training.flops import FlopCounter, measure_peak
from m3p.training.initial import initial_model
from m3p.training.loader import StepLoader, validation_loader
from m3p.training.loggers import MetricsFile, check_installed, open_logger
from m3p.training.module import M3PModule
from m3p.training.plan import BatchPlan
from m3p.training.setup import DTYPES, Setup
from m3p.training.strategies.base import Backend, environment
from m3p.training.strategies.ddp import DDPBackend
from m3p.training.strategies.zero import ZeroBackend
from m3p.training.trainer import StepTrainer
from m3p.utils.errors import UserError, first_line
from m3p.utils.hardware import device_name, loader_workers

log = logging.getLogger(__name__)

PROFILERS: dict[Any, type[Profiler]] = {
    True: PyTorchProfiler,
    "pytorch": PyTorchProfiler,
    "simple": SimpleProfiler,
    "advanced": AdvancedProfiler,
}
# Lightning's callbacks whose job m3p does itself, with the settings for it.
REPLACED = {LightningCheckpoint: "checkpoint.*", GradientAccumulationScheduler: "batch.*"}


def user_callbacks(settings: Settings) -> list[Callback]:
    """Those of `trainer.callbacks`. What would fail later, in them or in the logger, fails here."""
    check_installed(settings.logger)
    callbacks = []
    for name, options in settings.trainer.callbacks.items():
        try:
            callback = instantiate(f"trainer.callbacks.{name}", options, Callback)
        except MisconfigurationException as error:
            raise UserError(f"trainer.callbacks.{name}: {first_line(error)}") from None
        for kind, keys in REPLACED.items():
            if isinstance(callback, kind):
                raise UserError(f"trainer.callbacks.{name}: m3p does the job of {type(callback).__name__}. Use {keys}.")
        encode_state({"callbacks": {callback.state_key: callback.state_dict()}})
        callbacks.append(callback)
    return callbacks


def fit(
    setup: Setup, extra: Sequence[Callback], stop: StopRequest, checkpoint: Checkpoint | None, save: bool = True
) -> tuple[int, signal.Signals | None]:
    """Trains on from `checkpoint`. Returns the step reached, and the signal that interrupted it, if one did."""
    experiment, distributed, model = setup.experiment, setup.distributed, setup.model
    settings, first_step = experiment.settings, checkpoint.step if checkpoint else 0
    plan = BatchPlan.fitting(experiment.corpus.batch_sizes, distributed.world_size, setup.per_device)
    _announce(setup, plan)
    speed = SpeedMonitor(
        FlopCounter(model, experiment.objectives), measure_peak(distributed.device, DTYPES[setup.precision])
    )
    backend: Backend = (DDPBackend if settings.strategy == "ddp" else ZeroBackend)(
        model, settings, setup.precision, distributed, plan.micro_steps
    )

    with ExitStack() as held:
        loggers: list[Logger] = [DummyLogger()]
        on_main: list[Callback] = []
        with distributed.together():
            if distributed.is_main:
                metrics = MetricsFile(settings.run_dir, first_step)
                loggers = [held.enter_context(open_logger(settings, first_step)), metrics]
                on_main = [MetricsLineWriter(metrics), Progress()]
        stopping = StopCoordinator(stop)
        saving = (
            [held.enter_context(closing(Checkpointer(settings, setup.tokenizer, stopping, distributed)))]
            if save
            else []
        )
        load_initial = partial(initial_model, settings, experiment.corpus, experiment.objectives)
        # The order matters: a step is checked, validated and logged before it can be saved.
        callbacks = [
            Restorer(checkpoint),
            LearningRateSchedule(),
            LossMonitor(),
            DivergenceGuard(experiment.corpus.streams),
            *([BlendWithInit(share, load_initial)] if (share := settings.optim.blend_with_init) else []),
            SourceMonitor(setup.training.streams, setup.validation.streams if setup.validation else {}),
            *([RecallEvaluator(experiment.recall_sets, setup.tokenizer)] if experiment.recall_sets else []),
            *extra,
            *on_main,
            stopping,
            *saving,
            speed,
        ]
        training, validation = _loaders(setup, plan, first_step)
        held.enter_context(closing(training))
        held.enter_context(warnings.catch_warnings())
        # Advice about Lightning's own loaders, loops and launchers, none of which is in use.
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        trainer = _trainer(setup, backend, callbacks, loggers, first_step, plan)
        with explaining_the_compiler():
            module = M3PModule(model, experiment.objectives, settings, backend, distributed, setup.new_weights or ())
            trainer.fit(module, training, validation)
    if stopping.by_callback:
        log.info("A callback stopped the run at step %d.", trainer.global_step)
    return trainer.global_step, stopping.signal


def _announce(setup: Setup, plan: BatchPlan) -> None:
    distributed, parameters = setup.distributed, sum(each.numel() for each in setup.model.parameters())
    log.info(
        f"{parameters:,} parameters; {setup.experiment.settings.strategy} in {setup.precision} on "
        f"{distributed.world_size} x {device_name(distributed.device)}; a step is "
        f"{' and '.join(f'{size} {name}' for name, size in plan.sizes.items())}; batch.per_device is "
        f"{setup.per_device}; micro-steps for each rank: {plan.micro_steps}."
    )


def _loaders(setup: Setup, plan: BatchPlan, first_step: int) -> tuple[StepLoader, StepLoader | None]:
    settings, distributed = setup.experiment.settings, setup.distributed
    if (workers := settings.data.workers) is None:
        workers = loader_workers(distributed.device, distributed.cores)
    steps, most = range(first_step, settings.trainer.max_steps), settings.validation
    training = StepLoader(setup.training, plan, steps, distributed, workers, settings.trainer.timeout_minutes)
    if setup.validation is None:
        return training, None
    return training, validation_loader(setup.validation, most.pairs, most.texts, setup.per_device, distributed)


def _trainer(
    setup: Setup, backend: Backend, callbacks: list[Callback], loggers: list[Logger], first_step: int, plan: BatchPlan
) -> StepTrainer:
    settings, distributed = setup.experiment.settings, setup.distributed
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    profiler = PROFILERS.get(settings.trainer.profiler)
    return StepTrainer(
        settings,
        first_step,
        plan.micro_steps,
        accelerator=distributed.device.type,
        devices=distributed.rank_info.local_world_size,
        strategy=backend.strategy,
        # Parallel strategies carry their own; without one, a lone process would take up SLURM's.
        plugins=None if hasattr(backend.strategy, "cluster_environment") else environment(distributed.rank_info),
        callbacks=callbacks,
        logger=loggers,
        profiler=profiler and profiler(settings.run_dir / "profile", f"from-step-{first_step}"),
        limit_val_batches=None if setup.validation else 0,
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
    )
