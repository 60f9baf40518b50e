"""Recall at k in both directions. A tie always counts against the query."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from m3p.retrieval.matrices import ScoreMatrix, row_blocks
from m3p.utils.errors import UserError

KS = (1, 5, 10)
RESAMPLES = 2000

Matrix = np.ndarray | ScoreMatrix


def _wrong_ahead(scores: Matrix, image_of_row: np.ndarray, image_of_column: np.ndarray) -> np.ndarray:
    """For each row, how many wrong answers score at least as high as its best right one."""
    counts = []
    for rows in row_blocks(len(image_of_row), len(image_of_column)):
        block, relevant = scores[rows], image_of_row[rows, None] == image_of_column
        if not np.isfinite(block).all():
            raise UserError("The model gave scores that are not finite, so they cannot be ranked.")
        best = block.max(1, keepdims=True, where=relevant, initial=-np.inf)
        counts.append(np.count_nonzero((block >= best) & ~relevant, 1))
    return np.concatenate(counts)


@dataclass(frozen=True)
class Hits:
    """Which queries found a right answer in their top k, with a row for each image and a column for each k."""

    image_to_text: np.ndarray  # whether any of the image's captions was found
    text_to_image: np.ndarray  # how many of its captions found it
    captions: np.ndarray  # how many captions it has

    @classmethod
    def from_scores(cls, scores: Matrix, image_of_caption: np.ndarray, for_images: Matrix | None = None) -> Self:
        """`scores` is [captions, images]. Image queries use its transpose, or `for_images` [images, captions]."""
        for_images = scores.transpose() if for_images is None else for_images
        images = np.arange(len(for_images))
        by_caption = _wrong_ahead(scores, image_of_caption, images)
        return cls(
            image_to_text=_wrong_ahead(for_images, images, image_of_caption)[:, None] < KS,
            text_to_image=np.stack([np.bincount(image_of_caption, by_caption < k) for k in KS], 1),
            captions=np.bincount(image_of_caption),
        )

    @classmethod
    def by_chance(cls, image_of_caption: np.ndarray) -> Self:
        """What random scores would get, on average."""
        total, captions = len(image_of_caption), np.bincount(image_of_caption)
        all_wrong = [
            (np.maximum(total - captions[:, None] - drawn, 0) / (total - drawn)).prod(1)
            for drawn in (np.arange(min(k, total)) for k in KS)
        ]
        return cls(
            1 - np.stack(all_wrong, 1), captions[:, None] * np.minimum(1, np.divide(KS, len(captions))), captions
        )

    @classmethod
    def of_folds(cls, folds: Sequence[Self]) -> Self:
        """The hits of several folds together."""
        return cls(*(np.concatenate([vars(fold)[name] for fold in folds]) for name in vars(folds[0])))

    @classmethod
    def mean_of(cls, runs: Sequence[Self]) -> Self:
        """Of several runs on one test. Its recalls are the means of theirs."""
        return cls(*(np.mean([vars(run)[name] for run in runs], 0) for name in vars(runs[0])))

    def recalls(self) -> np.ndarray:
        """Recall in percent, as [direction, k], with image to text first."""
        by_caption = self.text_to_image.sum(0) / self.captions.sum()
        return 100 * np.stack([self.image_to_text.mean(0), by_caption])

    def mean_recall(self) -> float:
        """The mean over both directions and every k, in percent."""
        return float(self.recalls().mean())

    def resampled(self) -> np.ndarray:
        """[resamples, direction, k]: the recalls of bootstrap resamples of the images, each with its captions.

        Any hits of so many images get the same resamples, so two models' are paired.
        """
        rng, count = np.random.default_rng(0), len(self.captions)
        columns = np.column_stack([self.image_to_text, self.text_to_image, np.ones(count), self.captions])
        times_drawn = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
        sums = np.stack([times @ columns for times in times_drawn])
        return 100 * sums[:, :-2].reshape(-1, 2, len(KS)) / sums[:, -2:, None]

    def interval(self) -> tuple[float, float]:
        """A 95% bootstrap interval of the mean recall."""
        low, high = np.percentile(self.resampled().mean((1, 2)), [2.5, 97.5])
        return float(low), float(high)
