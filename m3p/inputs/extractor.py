"""What made a set of regions. Shards, checkpoints and models all carry it, so that features never get mixed."""

from dataclasses import dataclass, replace
from typing import Any, Self

PRECOMPUTED = "precomputed"  # by a detector that m3p did not run


@dataclass(frozen=True, kw_only=True)
class ExtractorInfo:
    """A detector, its options and the shape of its regions. `num_classes` is 0 if they have no classes."""

    detector: str
    options: dict[str, Any]
    feature_dim: int
    num_classes: int

    @property
    def has_whole_photo(self) -> bool:
        """Whether an image's first region is a vector for the whole photo."""
        return self.detector == "grid"

    @property
    def views(self) -> int:
        """How many crops and mirror images of a photo its whole-photo vector is the mean of."""
        return self.options.get("views", 1)

    def with_one_view(self) -> Self:
        """The same extractor without that averaging, whose features lie in the same space."""
        return replace(self, options={key: value for key, value in self.options.items() if key != "views"})

    def __str__(self) -> str:
        options = "".join(f"{key}={value}, " for key, value in self.options.items())
        return f"{self.detector} ({options}{self.feature_dim} features, {self.num_classes} classes)"


def unnamed_dump(feature_dim: int) -> ExtractorInfo:
    """Stands for any dump of this width, in a model whose checkpoint does not say which it was trained on."""
    return ExtractorInfo(detector=PRECOMPUTED, options={}, feature_dim=feature_dim, num_classes=0)
