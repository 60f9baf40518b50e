"""What the contrastive objectives share: a symmetric InfoNCE loss over the whole global batch.

A micro-step holds the graph of its own embeddings and takes all the others as constants. It differentiates the whole
batch's loss with respect to its own, so the micro-steps' gradients add up to that of one large batch. As in GradCache,
the embeddings of a rank's later micro-batches are first computed without gradients. Under dropout that pass draws its
own masks, so the gradient is right in expectation.

Embeddings are [2, samples, width]: the two sides of each sample, such as its caption and its image. Any further
rows are extra candidates of the second kind, which are negatives for every sample's first side.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from m3p.data.collate import MicroBatch, Targets
from m3p.data.order import key
from m3p.model.precision import full_precision
from m3p.objectives.base import Loss, Objective
from m3p.objectives.step import Encode, MicroStep, StepBatch


@dataclass(frozen=True)
class CachedEmbeddings:
    """What a step's micro-steps need of each other."""

    ignored: Tensor  # [samples, candidates]: true where a candidate is neither the answer nor a wrong one
    later: Sequence[Tensor] = ()  # of this rank's micro-batches after the first
    gathered: Tensor | None = None  # of the global batch, once the first micro-batch's are known too


class InfoNCE(Objective):
    """Each side of a sample must find the other among the global batch's."""

    @abstractmethod
    def embed(self, head: Any, hidden: Tensor, targets: Targets, batch: MicroBatch) -> Tensor:
        """[2 or more, samples, width], as unit vectors in fp32."""

    @abstractmethod
    def identities(self, sample: Any) -> tuple[int | str, int | str]:
        """Of its two sides. Samples that share either one are not each other's negatives."""

    def extra_identities(self, batch: MicroBatch) -> Sequence[Sequence[int | str]]:
        """For each row of `embed` after the second, the identity of each candidate in it."""
        return ()

    def softmax_temperature(self) -> float:
        """What the cosines are divided by."""
        return self.settings.model.temperature

    def sample_losses(self, logits: Tensor) -> Tensor:
        """[samples, candidates] to [samples]. A candidate that is ignored has the logit -inf."""
        return (logits[:, : len(logits)].logsumexp(0) + logits.logsumexp(1)) / 2 - logits.diagonal()

    def before_step(self, step: StepBatch, encode: Encode) -> StepBatch:
        if self.name in step.cache:  # another objective has asked for `similarity`
            return step
        # The first micro-step supplies its own embeddings, which saves a pass.
        later = [encode(self.name, batch, self.embed) for batch in step.micro_batches[1:]]
        return step.with_cache({self.name: CachedEmbeddings(self._ignored(step), later)})

    def similarity(self, step: StepBatch, encode: Encode) -> tuple[StepBatch, Tensor]:
        """The step with all its embeddings cached, and their logits, [samples, samples]. All ranks must call it."""
        ignored = self._ignored(step)
        gathered = self._all_gather([encode(self.name, batch, self.embed) for batch in step.micro_batches], step)
        cached = CachedEmbeddings(ignored, gathered=gathered)
        return step.with_cache({self.name: cached}), self._logits(gathered[:2])

    def loss(self, head: Any, hidden: Tensor, targets: Targets, micro_step: MicroStep) -> Loss:
        step, own = micro_step.step, self.embed(head, hidden, targets, micro_step.batch)
        cached: CachedEmbeddings = step.cache[self.name]
        gathered = self._all_gather([own, *cached.later], step) if cached.gathered is None else cached.gathered

        places, embeddings = step.places(micro_step.batch, self.stream), gathered.clone()
        embeddings[:, places] = own.nan_to_num()
        logits = self._logits(embeddings).masked_fill(cached.ignored, -torch.inf)
        losses = self.sample_losses(logits)
        # Zero in value. It gives this micro-batch's losses, between them, the gradient of all samples' losses.
        gradient = (losses.sum() - losses.sum().detach()) / max(own.shape[1], 1)
        # An embedding that is not finite spoils its own sample's loss and no other, so that the sample can be named.
        values = losses[places].detach() + gradient + 0 * own.detach().sum((0, 2))
        return Loss(values, cache=replace(cached, gathered=gathered))

    def flops_per_state(self, head: Any) -> int:
        return 0  # the head sees one mean for each view, which is next to nothing

    def _logits(self, embeddings: Tensor) -> Tensor:
        with full_precision(embeddings.device):
            return embeddings[0] @ embeddings[1:].flatten(0, 1).T / self.softmax_temperature()

    def _ignored(self, step: StepBatch) -> Tensor:
        gathered = self._all_gather([self._identity_keys(batch) for batch in step.micro_batches], step)
        keys = gathered.to(step.distributed.device, non_blocking=True)
        sides, extra = keys[:2], keys[2:].flatten()
        related = torch.stack([one[:, None] == other for one in sides for other in sides]).any(0)
        # An extra candidate is also right for a sample if it is the second side of a related one.
        right = related.float() @ (sides[1][:, None] == extra).float() > 0
        return torch.cat([related.fill_diagonal_(False), right], 1)

    def _identity_keys(self, batch: MicroBatch) -> Tensor:
        """[sides, samples]: a hash of each embedding's identity."""
        own = [self.identities(sample) for sample in batch.samples[self.stream].items]
        rows = [[first for first, _ in own], [second for _, second in own], *self.extra_identities(batch)]
        return torch.tensor([[key(repr(each)) >> 1 for each in row] for row in rows], dtype=torch.int64)

    def _all_gather(self, parts: Sequence[Tensor], step: StepBatch) -> Tensor:
        """From one [sides, samples, ...] for each of this rank's micro-batches, to the global batch's. A collective."""
        whole = parts[0].new_zeros(len(parts[0]), step.sizes[self.stream], *parts[0].shape[2:])
        for batch, part in zip(step.micro_batches, parts, strict=True):
            whole[:, step.places(batch, self.stream)] = part.detach().nan_to_num()
        return step.distributed.sum(whole)
