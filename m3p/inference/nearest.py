"""The embeddings nearest to a query."""

import torch
from torch import Tensor


class Nearest:
    def __init__(self, embeddings: Tensor) -> None:
        self._embeddings = embeddings

    def __call__(self, query: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The highest cosines, in order, and their rows."""
        return torch.topk(self._embeddings @ query, min(count, len(self._embeddings)))
