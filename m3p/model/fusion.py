"""Kiela and Bottou's fusion: each modality as a unit vector, weighted, side by side.

fuse([text, image], [0.7, 0.3])  is  0.7 * text / |text|  followed by  0.3 * image / |image|
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from m3p.model.config import Pooling


def fuse(parts: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Each part is [..., its own width]. A part of zeros, which stands for a missing one, stays zero."""
    if min(weights) < 0 or not math.isclose(sum(weights), 1):
        raise ValueError(f"The weights {list(weights)} must be 0 or more and sum to 1.")
    return torch.cat([weight * normalize(part, dim=-1) for part, weight in zip(parts, weights, strict=True)], -1)


def pool(rows: Tensor, owners: Tensor, count: int, how: Pooling) -> Tensor:
    """[count, width]: the mean or the element-wise maximum of each owner's rows, in fp32 at least."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if how == "max":
        # Not from zeros: a maximum that ties with the start would share its gradient with it.
        lowest = rows.new_full((count, rows.shape[1]), -torch.inf)
        return lowest.scatter_reduce(0, owners[:, None].expand_as(rows), rows, "amax")
    sizes = rows.new_zeros(count).index_add(0, owners, rows.new_ones(len(owners)))
    return rows.new_zeros(count, rows.shape[1]).index_add(0, owners, rows) / sizes[:, None]
