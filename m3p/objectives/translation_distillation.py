"""Multilingual distillation (Reimers and Gurevych 2020): a translation learns its original's embedding.

The teacher is the model itself, in the language that it knows best. That side is encoded without gradients, so a
sentence pair costs two thirds of what it does in the translation contrastive loss.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from m3p.data.collate import MicroBatch, Targets
from m3p.data.requests import Request, SampleContext
from m3p.data.samples import Translation
from m3p.model.network import EMBEDDING_HEAD, M3P
from m3p.objectives.base import Objective
from m3p.objectives.step import Encode, MicroStep, StepBatch
from m3p.utils.errors import UserError
from m3p.utils.languages import select_languages


class TranslationDistillation(Objective):
    """The squared distance from a translation's embedding to that of its sentence in the `teacher` language."""

    stream = "parallel"
    title = "Translation distillation"
    shared_head = EMBEDDING_HEAD

    teacher: str = "en"

    def build_head(self, model: M3P) -> None:
        """Called only if no contrastive objective has built the head."""
        raise UserError(
            f"{self.name} alone would draw all embeddings to one point. Set objectives.contrastive.enabled=true."
        )

    def requests(self, sample: Translation, context: SampleContext, rng: np.random.Generator) -> Iterator[Request]:
        teachers = select_languages(self.teacher, sample.languages)
        if not teachers:
            raise UserError(
                f"objectives.{self.name}.teacher={self.teacher} is no side of the parallel text in "
                f"{'-'.join(sample.languages)}. Change it, or data.parallel_languages."
            )
        side = sample.languages.index(teachers[0])
        original, translation = (context.caption(sample.texts[each]) for each in (side, 1 - side))
        # An alternative stays out of the training pass.
        yield Request(translation, context.embedding_positions, [0], alternatives=[original])

    def before_step(self, step: StepBatch, encode: Encode) -> StepBatch:
        originals = [encode(self.name, self._originals(batch), _embed) for batch in step.micro_batches]
        return step.with_cache({self.name: originals})

    def loss(self, head: Any, hidden: Tensor, targets: Targets, micro_step: MicroStep) -> Tensor:
        originals = micro_step.step.cache[self.name][micro_step.index]
        return (_embed(head, hidden, targets, micro_step.batch) - originals).square().sum(1)

    def flops_per_state(self, head: Any) -> int:
        return 0  # the head sees one mean for each view, which is next to nothing

    def _originals(self, batch: MicroBatch) -> MicroBatch:
        choices = batch.requests[self.name].choices
        return batch.with_views(self.name, {request: choice.views[0] for request, choice in choices.items()})


def _embed(head: Any, hidden: Tensor, targets: Targets, batch: MicroBatch) -> Tensor:
    return head(hidden, targets.owners, targets.request_count)
