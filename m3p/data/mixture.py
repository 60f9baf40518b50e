"""Mixing several sources of samples, such as languages, in fixed shares and without state."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, repeat

from m3p.config.settings import Data
from m3p.data.order import key

RESOLUTION = 2**32


def smoothed_shares(sizes: Iterable[int], exponent: float, factors: Iterable[float] | None = None) -> list[float]:
    """In proportion to each size to the power `exponent`, times its factor."""
    weights = [size**exponent * factor for size, factor in zip(sizes, factors or repeat(1), strict=False)]
    return [weight / sum(weights) for weight in weights]


def language_shares(sizes: Mapping[str, int], data: Data) -> list[float]:
    """Of languages, or pairs of them, by `data.language_smoothing` and `data.language_weights`."""
    factors = [data.language_weights.get(name, 1) for name in sizes]
    return smoothed_shares(sizes.values(), data.language_smoothing, factors)


class Mixture:
    """Deals positions out to sources in proportion to their shares, with no state.

    The sources are halved again and again. At each split, `floor(n * share + phase)` of the first n positions go
    left. That count is at once the position inside the half, so every source is read in order with no gaps, and
    any stretch of positions holds each source's share to within a few samples.
    """

    def __init__(self, shares: Sequence[float], seed: int) -> None:
        self._bounds = [0, *accumulate(max(1, round(share * RESOLUTION)) for share in shares)]
        self._phase = cache(lambda low, high: key(seed, "mixture", low, high))

    def __getitem__(self, position: int) -> tuple[int, int]:
        """The source, and the position within it."""
        low, high = 0, len(self._bounds) - 1
        while high - low > 1:
            middle, gone_left, goes_left = self._split(position, low, high)
            low, high, position = (low, middle, gone_left) if goes_left else (middle, high, position - gone_left)
        return low, position

    def counts(self, positions: int) -> list[int]:
        """How many of the first so many positions each source gets."""

        def within(count: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [count]
            middle, gone_left, _ = self._split(count, low, high)
            return within(gone_left, low, middle) + within(count - gone_left, middle, high)

        return within(positions, 0, len(self._bounds) - 1)

    def _split(self, position: int, low: int, high: int) -> tuple[int, int, bool]:
        """Where these sources are halved, how many earlier positions went to the left half, and if this one does."""
        middle = (low + high) // 2
        left, both = self._bounds[middle] - self._bounds[low], self._bounds[high] - self._bounds[low]
        gone_left, remainder = divmod(position * left + self._phase(low, high) % both, both)
        return middle, gone_left, remainder + left >= both
