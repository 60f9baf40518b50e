"""Moving the final weights part of the way back to the pretrained ones, as in WiSE-FT (Wortsman et al. 2022)."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from m3p.model.network import M3P
from m3p.training.initial import InitialModel

log = logging.getLogger(__name__)


class BlendWithInit(Callback):
    """After the last step, and so before its validation and its checkpoint."""

    def __init__(self, share: float, load_initial: Callable[[], InitialModel]) -> None:
        self._share, self._load_initial = share, load_initial

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch.is_last and trainer.global_step == pl_module.settings.trainer.max_steps:
            log.info("Moving the weights %g of the way back to model.init.", self._share)
            with pl_module.distributed.together():
                blend(pl_module.model, self._load_initial(), self._share)


@torch.no_grad()
def blend(model: M3P, initial: InitialModel, share: float) -> None:
    """New weights stay, and so does the word table, whose rarer rows hold much of what was learnt of a language."""
    for name, parameter in model.named_parameters():
        if name not in initial.new_weights and parameter is not model.embeddings.words.weight:
            parameter.lerp_(initial.model.get_parameter(name).to(parameter), share)
