"""Restoring the optimiser and the callbacks from a checkpoint, and collecting the callbacks' state for one."""

from typing import Any

import pytorch_lightning
from pytorch_lightning import Callback, Trainer

from m3p.runs.callback_state import EncodedState, encode_state
from m3p.runs.checkpoints import Checkpoint


class Restorer(Callback):
    """It comes first, so that the other callbacks see the restored state. The weights are loaded before it runs."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._checkpoint:
            saved = _header(trainer) | self._checkpoint.callback_state()
            for callback in trainer.callbacks:
                callback.on_load_checkpoint(trainer, pl_module, saved)
            for callback in trainer.callbacks:
                if state := saved["callbacks"].get(callback.state_key):
                    callback.load_state_dict(state)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.backend.restore(self._checkpoint.optimizer() if self._checkpoint else None)


def collect_callback_state(trainer: Any) -> EncodedState | None:
    """Calls `state_dict` and `on_save_checkpoint` as Lightning does. None if no callback has anything to keep."""
    header = _header(trainer)
    states = {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())}
    checkpoint = header | {"callbacks": states}
    for callback in trainer.callbacks:
        callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
    return encode_state(checkpoint) if checkpoint["callbacks"] or checkpoint.keys() != header.keys() else None


def _header(trainer: Trainer) -> dict[str, Any]:
    version = pytorch_lightning.__version__
    return {"epoch": 0, "global_step": trainer.global_step, "pytorch-lightning_version": version, "callbacks": {}}
