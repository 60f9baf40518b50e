"""What an evaluation found, as a file and as a table."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from m3p.retrieval.recall import KS, Hits
from m3p.utils.records import Record, Stored, added_later
from m3p.utils.tables import table


class Overlap(Record):
    """How many of the scored photos the model trained on, and how far that could be checked."""

    images: int
    checked: Literal["photos", "regions", "unknown"]
    note: str | None  # both in words; None if the photos were all compared and none was trained on

    @classmethod
    def of(cls, seen: int, total: int, complete: bool, by_regions: bool) -> Self:
        """`complete` is whether all of the model's training images are on record."""
        notes = [f"The model trained on {seen:,} of the {total:,} photos, so its recall is too high."] if seen else []
        if not complete:
            notes.append(
                f"It is unknown whether the model trained on {'any others' if seen else 'these photos'}: "
                "it, or a model that it started from, has no record of its training photos."
            )
        elif by_regions:
            notes.append(
                "Some photos were checked against the training photos by their regions, as their bytes are unknown. "
                "That misses a training photo whose features were extracted again."
            )
        checked: Literal["photos", "regions"] = "regions" if by_regions else "photos"
        return cls(images=seen, checked=checked if complete else "unknown", note=" ".join(notes) or None)


class ModelFacts(Record):
    """Which model was scored. Only a model that m3p trained has more than a name."""

    name: str  # as the command gave it
    step: int | None = None
    seed: int | None = None
    experiment: str | None = None  # the same for runs that differ only in their seed


Counts = Annotated[str, Field(pattern=r"^[0-9]{1,9}( [0-9]{1,9})*$")]
ByK = Annotated[list[Counts], Field(min_length=len(KS), max_length=len(KS))]


class StoredHits(Record):
    """`Hits`, for a paired bootstrap. Each string has a number for each image, which keeps the file short."""

    image_to_text: ByK
    text_to_image: ByK
    captions: Counts

    @classmethod
    def of(cls, hits: Hits, order: Sequence[int]) -> Self:
        def joined(counts: np.ndarray) -> str:
            return " ".join(map(str, counts[order].astype(int).tolist()))

        by_image, by_caption = (list(map(joined, each.T)) for each in (hits.image_to_text, hits.text_to_image))
        return cls(image_to_text=by_image, text_to_image=by_caption, captions=joined(hits.captions))

    def unpacked(self) -> Hits:
        parts = self.image_to_text, self.text_to_image, [self.captions]
        by_image, by_caption, captions = (np.array([line.split() for line in part], int).T for part in parts)
        return Hits(by_image, by_caption, captions[:, 0])


class LanguageResult(Record):
    """Recall in one language. docs/evaluation.md explains each field."""

    mean_recall: float
    interval: tuple[float, float]
    embeddings_alone: float | None
    chance: float
    images: int
    captions: int
    cut_captions: int | None = added_later()
    folds: int
    passes: int
    image_to_text: dict[str, float]
    text_to_image: dict[str, float]
    images_sha256: str
    captions_sha256: str | None = added_later()
    hits: StoredHits | None = added_later()

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if not self.image_to_text.keys() == self.text_to_image.keys() == {f"r{k}" for k in KS}:
            raise ValueError("a language lacks one of r1, r5 and r10")
        lines = [*self.hits.image_to_text, *self.hits.text_to_image, self.hits.captions] if self.hits else []
        if any(line.count(" ") + 1 != self.images for line in lines):
            raise ValueError("a language's hits are not one for each image")
        return self


class Results(Stored):
    """An evaluation's figures for each language, as `--json` stores them."""

    format: str = "m3p-results"
    version: int = 2
    model: ModelFacts | None = added_later()
    data: str | None = added_later()
    split: str
    protocol: str
    options: dict[str, str | int | float] | None = added_later()  # of ranking and views, where not the defaults
    languages: dict[str, LanguageResult]
    training_overlap: Overlap | None = added_later()  # validation during training has none

    def notes(self) -> list[str]:
        """What a reader of the figures must know: cut captions, and photos that the model may have trained on."""
        notes = [
            f"{each.cut_captions:,} of the {each.captions:,} {language} captions were cut to fit the model's positions."
            for language, each in self.languages.items()
            if each.cut_captions
        ]
        return [*notes, note] if self.training_overlap and (note := self.training_overlap.note) else notes

    def table(self) -> str:
        """The figures as text, with a row for each language."""
        recalls = [f"{direction} R@{k}" for direction in ("i>t", "t>i") for k in KS]
        rows = [["language", "images", "captions", *recalls, "chance", "mean recall", "95% interval"]]
        for language, each in self.languages.items():
            figures = [*each.image_to_text.values(), *each.text_to_image.values(), each.chance, each.mean_recall]
            cells = [f"{figure:.1f}" for figure in figures]
            rows.append(
                [language, str(each.images), str(each.captions), *cells, "{:.1f}-{:.1f}".format(*each.interval)]
            )
        return table(rows)
