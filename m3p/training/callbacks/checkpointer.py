"""Saving checkpoints. Training waits only for a copy in host memory, which a thread then writes."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from m3p.config.settings import Settings
from m3p.distributed.context import DistributedContext
from m3p.inputs.tokenizer import Tokenizer
from m3p.runs.checkpoints import Checkpoints, Snapshot
from m3p.runs.record import METRICS
from m3p.training.callbacks.recall import MEAN_RECALL
from m3p.training.callbacks.restore import collect_callback_state
from m3p.training.callbacks.stopping import StopCoordinator
from m3p.training.loggers import flush
from m3p.training.module import M3PModule
from m3p.training.resume import stopping_rule
from m3p.training.trainer import StepCallback, StepTrainer
from m3p.utils.files import sync


class Checkpointer(StepCallback):
    """Saves by step, by the clock, at a best recall, and at any stop. One save at most is in flight."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, stopping: StopCoordinator, distributed: DistributedContext
    ) -> None:
        self._settings, self._tokenizer, self._stopping, self._distributed = settings, tokenizer, stopping, distributed
        self._checkpoints = Checkpoints(settings.run_dir)
        best = distributed.on_main(self._checkpoints.best_valid)
        self._best_recall = (best.mean_recall() or 0) if best else -1
        self._saved_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def on_step_end(self, trainer: StepTrainer, pl_module: M3PModule) -> None:
        step, when = trainer.global_step, self._settings.checkpoint
        late = time.monotonic() - self._saved_at >= 60 * when.every_minutes
        failed = bool(self._writing and self._writing.done() and self._writing.exception())
        late, failed = self._distributed.sum(torch.tensor([late, failed], dtype=torch.int32)).bool().tolist()

        recall = self._new_recall(trainer)
        best = recall is not None and recall > self._best_recall
        final = trainer.should_stop or step == trainer.max_steps
        scheduled = any(step % every == 0 for every in (when.every_steps, when.keep_every) if every)
        if final or best or late or scheduled or failed:
            self._wait_together()
            self._start_saving(trainer, pl_module, recall)
        if final:
            self._wait_together()

    def wait(self) -> None:
        """Until the save in flight, if any, is on disk. It raises that save's error."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """However training ended, a save that has begun is finished."""
        self._thread.shutdown()
        self.wait()

    def _wait_together(self) -> None:
        with self._distributed.together():
            self.wait()

    def _new_recall(self, trainer: StepTrainer) -> float | None:
        if not (trainer.validates_at(trainer.global_step) and MEAN_RECALL in trainer.callback_metrics):
            return None
        return self._distributed.gather(trainer.callback_metrics[MEAN_RECALL].item())[0]

    def _start_saving(self, trainer: Any, module: M3PModule, recall: float | None) -> None:
        weights, optimizer = module.backend.gather()
        with self._distributed.together():
            callbacks = collect_callback_state(trainer)
            flush(trainer.loggers)
        if self._distributed.is_main:
            rule = stopping_rule(self._settings) if self._stopping.by_callback else None
            config = module.model.config
            snapshot = Snapshot(
                trainer.global_step, config, self._tokenizer, weights, optimizer, callbacks, recall, rule
            )
            self._writing = self._thread.submit(self._write, snapshot)
        self._saved_at = time.monotonic()
        self._best_recall = max(self._best_recall, -1 if recall is None else recall)

    def _write(self, snapshot: Snapshot) -> None:
        sync(self._settings.run_dir / METRICS)
        self._checkpoints.save(snapshot)
        self._checkpoints.prune(self._settings.checkpoint.keep, self._settings.checkpoint.keep_every)
