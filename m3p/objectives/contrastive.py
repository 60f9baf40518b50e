"""The image-text contrastive loss (ITC), as in CLIP. It is our addition to the paper's four objectives.

It trains the embeddings that retrieval ranks by, and that choose MC-VLM's hard negatives.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from m3p.data.collate import MicroBatch, Targets
from m3p.data.packing import View
from m3p.data.requests import Request, SampleContext
from m3p.data.samples import Pair
from m3p.model.heads import DirectEmbeddingHead, embedding_head
from m3p.model.network import EMBEDDING_HEAD, M3P
from m3p.objectives.infonce import InfoNCE
from m3p.utils.errors import UserError


class Contrastive(InfoNCE):
    """Caption and image are embedded apart, and each must find the other."""

    stream = "pairs"
    title = "Contrastive"
    shared_head = EMBEDDING_HEAD

    # Each pair brings this many more images, those at its place in the next steps, as negatives for every caption.
    extra_images: NonNegativeInt = 0
    # The weight of a penalty on captions that score higher, or lower, with wrong images than other captions do.
    self_normalisation: NonNegativeFloat = 0.0

    @property
    def target_shape(self) -> tuple[int, int]:  # type: ignore[override]
        """For each of a pair's images: where its regions start and stop in the micro-batch, and its number."""
        return 1 + self.extra_images, 3

    def build_head(self, model: M3P) -> nn.Module:
        if self.extra_images and not model.config.direct_images:
            raise UserError(f"objectives.{self.name}.extra_images needs model.image_embedding=direct.")
        return embedding_head(model.config)

    def requests(self, sample: Pair, context: SampleContext, rng: np.random.Generator) -> Iterator[Request]:
        later = (context.position + (1 + steps) * self.settings.batch.pairs for steps in range(self.extra_images))
        images = [sample.image, *(context.sample_at(position).image for position in later)]
        target = [((rows := context.region_rows(image)).start, rows.stop, image) for image in images]
        # A pair gives one loss value, so only the caption's request has a target.
        yield Request(context.caption(sample.text), context.embedding_positions, [target])
        if not context.direct_images:
            yield Request(View.of_image(sample.image), None, [], sort_key=1)

    def embed(self, head: Any, hidden: Tensor, targets: Targets, batch: MicroBatch) -> Tensor:
        pairs, bounds = len(targets.values), targets.values[..., :2].transpose(0, 1).flatten(0, 1)
        images = (batch.sequences.features, bounds) if isinstance(head, DirectEmbeddingHead) else pairs
        return head(hidden, targets.owners, pairs, images).unflatten(0, (2 + self.extra_images, pairs))

    def sample_losses(self, logits: Tensor) -> Tensor:
        losses = super().sample_losses(logits)
        if not self.self_normalisation:
            return losses
        return losses + self.self_normalisation * _log_partition_deviations(logits).square()

    def identities(self, sample: Pair) -> tuple[str, int]:
        return sample.original, sample.image

    def extra_identities(self, batch: MicroBatch) -> list[list[int]]:
        return batch.requests[self.name].targets[:, 1:, 2].T.tolist()


def _log_partition_deviations(logits: Tensor) -> Tensor:
    """Each caption's log-sum-exp over its wrong images, less the mean of those. Zero for a caption that has none.

    A caption's softmax is blind to a shift of all its scores, but an image that ranks captions is not.
    """
    wrong = logits.diagonal_scatter(torch.full_like(logits.diagonal(), -torch.inf))
    counted = wrong.isfinite().any(1)
    log_partitions = wrong.where(counted[:, None], 0).logsumexp(1) * counted
    return (log_partitions - log_partitions.sum() / counted.sum().clamp(min=1)) * counted
