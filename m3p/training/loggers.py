"""Where metrics go: always to metrics.jsonl, and to TensorBoard, W&B or MLflow, whose run goes on after a resume."""

import json
import math
import os
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from m3p.config.settings import Settings, flatten
from m3p.distributed.preemption import stop_signals_blocked
from m3p.runs.record import METRICS, TENSORBOARD
from m3p.utils.errors import UserError, first_line
from m3p.utils.files import write_text

PROJECT = "m3p"
RUN_ID = "run-id"


class MetricsFile(Logger):
    """metrics.jsonl. It gathers all that is logged during a step, and `end_step` writes that as one line."""

    name, version = "metrics", ""

    def __init__(self, run_dir: Path, first_step: int) -> None:
        super().__init__()
        self._path, self._values = run_dir / METRICS, dict[str, float]()
        _cut_after(self._path, first_step)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._values.update(metrics)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """run.json has them."""

    def end_step(self, step: int, write: bool) -> None:
        values, self._values = self._values, {}
        if write:
            finite = {name: float(value) if math.isfinite(value) else None for name, value in values.items()}
            try:
                with self._path.open("a") as file:
                    file.write(json.dumps({"step": step, **finite}) + "\n")
            except OSError as error:
                raise UserError(f"Cannot write {self._path}: {error.strerror}. The same command resumes.") from None


def _cut_after(path: Path, step: int) -> None:
    """Drops the lines past `step`, which are about to be written again, and any that a kill left unfinished."""
    with path.open("a+b") as file:
        file.seek(0)
        kept = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except ValueError:
                break
            kept += len(line)
        file.truncate(kept)


def flush(loggers: Sequence[Logger]) -> None:
    """Before a checkpoint, since a resume does not log its steps again. Only TensorBoard's writer holds any back."""
    try:
        for logger in loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()
    except OSError as error:
        raise UserError(f"Cannot write the run's metrics: {error.strerror}. The same command resumes.") from None


def check_installed(logger: str) -> None:
    """Before any slow work."""
    try:
        import_module(logger)
    except ImportError as error:
        raise UserError(
            f"logger={logger}: {first_line(error)}. In m3p's folder, run: pip install '.[{logger}]'"
        ) from None


def open_logger(settings: Settings, first_step: int) -> AbstractContextManager[Logger]:
    """The one that `logger=` names. For the main rank only."""
    return {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}[settings.logger](settings, first_step)


class _TensorBoard(TensorBoardLogger):
    def finalize(self, status: str) -> None:
        with suppress(*([OSError] if status == "failed" else [])):  # or it would hide the error that stopped the run
            super().finalize(status)


@contextmanager
def _tensorboard(settings: Settings, first_step: int) -> Iterator[Logger]:
    logger = _TensorBoard(settings.run_dir, TENSORBOARD, "", default_hp_metric=False, purge_step=first_step + 1)
    report = threading.excepthook

    def unless_the_writer_failed(failure: Any) -> None:
        """TensorBoard's thread passes its error on to the next write, where it is reported without a traceback."""
        if not (issubclass(failure.exc_type, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
            report(failure)

    threading.excepthook = unless_the_writer_failed
    try:
        yield logger
    finally:
        threading.excepthook = report


@contextmanager
def _wandb(settings: Settings, first_step: int) -> Iterator[Logger]:
    import wandb

    if not (saved := settings.run_dir / "wandb" / RUN_ID).exists():
        write_text(saved, uuid.uuid4().hex[:16])
    name, project = (
        os.environ.get("WANDB_NAME", settings.run_dir.resolve().name),
        os.environ.get("WANDB_PROJECT", PROJECT),
    )
    logger = WandbLogger(name, settings.run_dir, id=saved.read_text(), project=project)
    try:
        with stop_signals_blocked():  # SLURM signals every process of a job, and W&B starts one of its own
            logger.log_hyperparams(settings.to_dict())
    except wandb.Error as error:
        raise UserError(f"W&B did not start: {first_line(error)} Without a network, set WANDB_MODE=offline.") from None
    status = 1
    try:
        yield logger
        status = 0
    finally:
        with suppress(wandb.Error):  # the run is saved, and `wandb sync` can send what is left
            wandb.finish(status)


@contextmanager
def _mlflow(settings: Settings, first_step: int) -> Iterator[Logger]:
    from mlflow.exceptions import MlflowException

    (folder := (settings.run_dir / "mlflow").resolve()).mkdir(exist_ok=True)
    saved, server = folder / RUN_ID, os.environ.get("MLFLOW_TRACKING_URI")
    try:
        logger = MLFlowLogger(
            experiment_name=os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT),
            run_name=settings.run_dir.resolve().name,
            tracking_uri=server or f"sqlite:///{folder / 'mlflow.db'}",
            artifact_location=None if server else str(folder / "artifacts"),
            run_id=saved.read_text() if saved.exists() else None,
        )
        if not saved.exists():  # MLflow's parameters cannot change, so they are those of the first start
            logger.log_hyperparams(flatten(settings.to_dict()))
            write_text(saved, str(logger.run_id))
        logger.experiment.update_run(logger.run_id, status="RUNNING")
    except MlflowException as error:
        raise UserError(
            f"MLflow did not start: {first_line(error)} To begin a new MLflow run, remove {saved}."
        ) from None
    yield logger
