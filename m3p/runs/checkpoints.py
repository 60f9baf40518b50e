"""A run's checkpoints: `checkpoints/step-00000500/` is a model folder plus the optimiser's state.

One is written under a hidden name, flushed to disk and renamed, so a visible one was complete. Its checksums tell
whether it still is.
"""

import hashlib
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import xxhash
from safetensors.torch import load_file
from torch import Tensor

from m3p.inputs.tokenizer import Tokenizer
from m3p.model import folder as model_folder
from m3p.model.config import ModelConfig
from m3p.runs.callback_state import EncodedState, read_state
from m3p.runs.state import LossScale, OptimizerState
from m3p.utils.errors import UserError
from m3p.utils.files import PARTIAL, atomic, remove_partials
from m3p.utils.records import NewerFormatError, Stored, added_later

log = logging.getLogger(__name__)

STATE, OPTIMIZER, CALLBACKS = "state.json", "optimizer.safetensors", "callbacks.safetensors"


class CheckpointState(Stored):
    """state.json, which is written last."""

    format: str = "m3p-checkpoint"
    version: int = 2
    step: int
    optimizer_steps: int
    loss_scale: LossScale | None
    mean_recall: float | None  # on val, if this step measured it
    stopped_under: dict[str, Any] | None = added_later()  # if a callback ended the run here, the settings that did
    xxh128: dict[str, str]


@dataclass(frozen=True)
class Snapshot:
    """All that a checkpoint holds, copied to the host, so that training can go on while it is written."""

    step: int
    config: ModelConfig
    tokenizer: Tokenizer
    weights: Mapping[str, Tensor]
    optimizer: OptimizerState
    callbacks: EncodedState | None = None
    mean_recall: float | None = None
    stopped_under: dict[str, Any] | None = None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@dataclass(frozen=True, order=True)
class Checkpoint:
    """One checkpoint's folder."""

    step: int
    folder: Path

    def state(self) -> CheckpointState:
        return CheckpointState.read(self.folder / STATE)

    def damage(self, model_only: bool = False) -> str | None:
        """What is wrong with it, or with just its model, if anything. A read error is raised, since it may pass."""
        try:
            state = self.state()
        except NewerFormatError:
            raise
        except UserError as error:
            return str(error)
        if state.step != self.step:
            return f"{self.folder / STATE} is of step {state.step}."
        for name in (
            model_folder.FILES if model_only else dict.fromkeys([*model_folder.FILES, OPTIMIZER, *state.xxh128])
        ):
            if not (self.folder / name).exists():
                return f"{self.folder / name} is missing."
            if checksum(self.folder / name) != state.xxh128.get(name):
                return f"{self.folder / name} does not match its checksum."
        return None

    def mean_recall(self) -> float | None:
        try:
            return self.state().mean_recall
        except UserError:  # which `damage` reports
            return None

    def optimizer(self) -> OptimizerState:
        state = self.state()
        return OptimizerState(load_file(self.folder / OPTIMIZER), state.optimizer_steps, state.loss_scale)

    def callback_state(self) -> dict[str, Any]:
        return read_state(self.folder / CALLBACKS) if CALLBACKS in self.state().xxh128 else {}


def _first_valid(checkpoints: Iterable[Checkpoint], model_only: bool) -> Checkpoint | None:
    for checkpoint in checkpoints:
        if (damage := checkpoint.damage(model_only)) is None:
            return checkpoint
        log.warning("The checkpoint of step %d is damaged, and is passed over: %s", checkpoint.step, damage)
    return None


class Checkpoints:
    """All the checkpoints of a run."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(Checkpoint(int(name[1]), self.folder / name[0]) for name in names if name)

    def newest_valid(self, model_only: bool = False) -> Checkpoint | None:
        """None only if there is no checkpoint at all: starting again would overwrite the run."""
        checkpoints = self.all()
        newest = _first_valid(reversed(checkpoints), model_only)
        if checkpoints and not newest:
            raise UserError(f"Every checkpoint in {self.folder} is damaged. Restore one, or choose another run_dir.")
        return newest

    def best_valid(self) -> Checkpoint | None:
        """The best by validation recall whose model is whole, or None if none has a recall."""
        return _first_valid(self._best_first(), model_only=True)

    def _best_first(self) -> list[Checkpoint]:
        """The earliest of equals comes first."""
        scored = {each: recall for each in self.all() if (recall := each.mean_recall()) is not None}
        return sorted(scored, key=lambda each: -scored[each])

    def clear_after(self, step: int) -> None:
        """Make way for training on from `step`. Damaged checkpoints are set aside, never deleted."""
        remove_partials(self.folder)
        for checkpoint in self.all():
            if checkpoint.step > step:
                checkpoint.folder.replace(mkdtemp(prefix=f"damaged-{checkpoint.folder.name}-", dir=self.folder))

    def save(self, snapshot: Snapshot) -> None:
        step, optimizer = snapshot.step, snapshot.optimizer
        for name, tensor in (*snapshot.weights.items(), *optimizer.moments.items()):
            # NumPy's extremes need no temporary, and leave torch's threads to training.
            if not np.isfinite([tensor.numpy().min(initial=0), tensor.numpy().max(initial=0)]).all():
                raise UserError(f"After step {step}, {name} is not finite, so no checkpoint was saved.")
        target = self.folder / f"step-{step:08d}"
        try:
            with atomic(target) as scratch:
                scratch.mkdir()
                model_folder.save_model(scratch, snapshot.config, snapshot.weights, snapshot.tokenizer)
                model_folder.save_tensors(optimizer.moments, scratch / OPTIMIZER)
                if snapshot.callbacks:
                    snapshot.callbacks.write(scratch / CALLBACKS)
                CheckpointState(
                    step=step,
                    optimizer_steps=optimizer.steps,
                    loss_scale=optimizer.loss_scale,
                    mean_recall=snapshot.mean_recall,
                    stopped_under=snapshot.stopped_under,
                    xxh128={path.name: checksum(path) for path in sorted(scratch.iterdir())},
                ).write(scratch / STATE)
        except OSError as error:
            raise UserError(
                f"Cannot save {target}: {error.strerror}. Older checkpoints are untouched; the same command resumes."
            ) from None

    def prune(self, keep: int, keep_every: int | None = None) -> None:
        """Down to the newest `keep`, the best, and those at multiples of `keep_every`."""
        older = {each for each in self.all()[:-keep] if not (keep_every and each.step % keep_every == 0)}
        for checkpoint in older - set(self._best_first()[:1]):
            # Hidden first, so that a kill cannot leave half of one in view.
            checkpoint.folder.replace(self.folder / f".{checkpoint.folder.name}{PARTIAL}")
        remove_partials(self.folder)
