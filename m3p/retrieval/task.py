"""Image-text retrieval on one split, language by language."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from m3p.data.storage.dataset import Dataset
from m3p.retrieval.matrices import ScoreMatrix
from m3p.retrieval.ranking import Ranking, Scores
from m3p.retrieval.recall import KS, Hits
from m3p.retrieval.results import LanguageResult, Results, StoredHits
from m3p.retrieval.scoring import LazyRegions, Scorer
from m3p.utils.errors import UserError
from m3p.utils.languages import language_code, select_languages

Fold = dict[int, list[str]]  # each image's captions


class Answers(NamedTuple):
    """How one fold's captions ordered its images."""

    language: str
    captions: list[str]
    images: list[str]  # their names
    image_of_caption: np.ndarray
    scores: ScoreMatrix  # [captions, images]


Watcher = Callable[[Answers], None]


def captions_of(fold: Fold) -> tuple[list[str], np.ndarray]:
    """All its captions, and for each the place of its image."""
    texts = [caption for each in fold.values() for caption in each]
    return texts, np.arange(len(fold)).repeat([len(each) for each in fold.values()])


class Scored(NamedTuple):
    """A model's scores for one fold."""

    scores: Scores
    texts: list[str]
    image_of_caption: np.ndarray
    new_images: int  # those that this fold was the first to embed
    cut_captions: int

    def hits(self, scores: Scores) -> Hits:
        return Hits.from_scores(scores.for_captions, self.image_of_caption, scores.for_images)


class _FoldResult(NamedTuple):
    hits: Hits
    by_embeddings: Hits | None
    by_chance: Hits
    passes: int
    cut_captions: int


class RetrievalTask:
    """The captions of a split, in folds for each language. Regions are read only when they are scored.

    Each of `languages` gives one result, from all the stored ones that it selects: `en` merges `en_us` and `en_gb`.
    Without them, each stored language gives its own. With `exact`, `languages` are stored codes, and none is merged.
    """

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        languages: Sequence[str] | None = None,
        max_images: int | None = None,
        fold_size: int | None = None,
        exact: bool = False,
    ) -> None:
        self._split, self._max_images, self._fold_size = split, max_images, fold_size
        groups = (
            {code: [code] for code in languages} if exact and languages else _group_languages(dataset, split, languages)
        )
        self._folds = {name: self._read_folds(dataset, name, stored) for name, stored in groups.items()}
        self._regions = dataset.regions
        self.images = sorted({image for folds in self._folds.values() for fold in folds for image in fold})
        self._names = {image: dataset.regions.name(image) for image in self.images}

    def _read_folds(self, dataset: Dataset, name: str, stored: list[str]) -> list[Fold]:
        captions: Fold = {}
        for language in stored:
            for image, caption in dataset.captions(self._split, language):
                if image in captions or len(captions) != self._max_images:
                    captions.setdefault(image, []).append(caption)
        images = list(captions.items())
        size = self._fold_size or len(images)
        if len(images) % size:
            raise UserError(f"--fold-size {size} does not divide the {len(images)} {self._split} images in {name}.")
        return [dict(images[start : start + size]) for start in range(0, len(images), size)]

    def digest(self) -> str:
        """Of the captions and the images' names."""
        return hashlib.sha256(repr((self._folds, self._names)).encode()).hexdigest()[:16]

    def measure(self, scorer: Scorer, ranking: Ranking, watch: Watcher | None = None) -> Results:
        """Recall in each language. `watch` is shown each fold's scores. All ranks must call it."""
        ranking = ranking.for_model(scorer.model)
        embedded: dict[int, Tensor] = {}  # by image, for all languages
        return self.measure_by(partial(self._score, scorer=scorer, ranking=ranking, embedded=embedded), ranking, watch)

    def measure_by(self, score: Callable[[str, Fold], Scored], ranking: Ranking, watch: Watcher | None) -> Results:
        """The same for any way to `score` a language's fold, which `ranking` describes."""
        languages = {
            language: self._summarise(
                folds, [self._judge(score(language, fold), language, fold, watch) for fold in folds]
            )
            for language, folds in self._folds.items()
        }
        images = f"up to the first {self._max_images} images" if self._max_images else "all images"
        grouping = f"in folds of {self._fold_size}" if self._fold_size else "at once"
        return Results(split=self._split, protocol=f"{ranking}; {images}, {grouping}", languages=languages)

    def recall_by_match_weight(self, scorer: Scorer, weights: Sequence[float]) -> dict[str, np.ndarray]:
        """By language, the reranked mean recall at each weight, from one matching pass. All ranks must call it."""
        ranking, embedded, recalls = Ranking("rerank").for_model(scorer.model), dict[int, Tensor](), {}
        for language, folds in self._folds.items():
            by_fold = []
            for fold in folds:
                scored = self._score(language, fold, scorer, ranking, embedded)
                assert scored.scores.blend is not None
                by_fold.append([scored.hits(scored.scores.blend(weight)) for weight in weights])
            recalls[language] = np.array([Hits.of_folds(each).mean_recall() for each in zip(*by_fold, strict=True)])
        return recalls

    def _score(
        self,
        language: str,
        fold: Fold,
        scorer: Scorer,
        ranking: Ranking,
        embedded: dict[int, Tensor],
    ) -> Scored:
        """Score one fold, and add the images that it is the first to need to `embedded`."""
        texts, image_of_caption = captions_of(fold)
        captions, images = scorer.distinct(texts), LazyRegions(self._regions.__getitem__, list(fold))
        new, embeddings = [], None
        if ranking.embeds:
            new = [image for image in fold if image not in embedded]
            embedded.update(zip(new, scorer.embed_images(LazyRegions(self._regions.__getitem__, new)), strict=True))
            embeddings = torch.stack([embedded[image] for image in fold])
        scores = ranking.score(scorer, captions, images, language, embeddings)
        cut = np.count_nonzero(captions.lengths > scorer.token_limit(images if ranking.matches else ()))
        return Scored(scores, texts, image_of_caption, len(new), int(cut))

    def _judge(self, scored: Scored, language: str, fold: Fold, watch: Watcher | None) -> _FoldResult:
        scores, image_of_caption = scored.scores, scored.image_of_caption
        hits, by_embeddings = scored.hits(scores), None
        if scores.similarity is not None:
            by_embeddings = Hits.from_scores(scores.similarity, image_of_caption) if scores.blend else hits
        if watch:
            names = [self._names[image] for image in fold]
            watch(Answers(language, scored.texts, names, image_of_caption, scores.for_captions))
        passes = scored.new_images + scores.passes
        return _FoldResult(hits, by_embeddings, Hits.by_chance(image_of_caption), passes, scored.cut_captions)

    def _summarise(self, folds: list[Fold], results: list[_FoldResult]) -> LanguageResult:
        hits = Hits.of_folds([each.hits for each in results])
        by_embeddings = [each.by_embeddings for each in results if each.by_embeddings]
        image_to_text, text_to_image = (
            {f"r{k}": recall for k, recall in zip(KS, row, strict=True)} for row in hits.recalls()
        )
        listing = "\n\n".join("\n".join(sorted(self._names[image] for image in fold)) for fold in folds)
        # By name, so that two results pair up even if their data sets list the images in other orders.
        named = [(n, self._names[image], sorted(its)) for n, fold in enumerate(folds) for image, its in fold.items()]
        by_name = sorted(range(len(named)), key=named.__getitem__)
        return LanguageResult(
            mean_recall=hits.mean_recall(),
            interval=hits.interval(),
            embeddings_alone=Hits.of_folds(by_embeddings).mean_recall() if by_embeddings else None,
            chance=Hits.of_folds([each.by_chance for each in results]).mean_recall(),
            images=len(hits.captions),
            captions=hits.captions.sum(),
            cut_captions=sum(each.cut_captions for each in results),
            folds=len(folds),
            passes=sum(each.passes for each in results),
            image_to_text=image_to_text,
            text_to_image=text_to_image,
            images_sha256=hashlib.sha256(listing.encode()).hexdigest(),
            captions_sha256=hashlib.sha256(json.dumps(sorted(named)).encode()).hexdigest(),
            hits=StoredHits.of(hits, by_name),
        )


def _group_languages(dataset: Dataset, split: str, wanted: Sequence[str] | None) -> dict[str, list[str]]:
    """The stored languages behind each result, by the result's name."""
    available = dataset.caption_languages(split)
    if not wanted:
        return {code: [code] for code in available}
    groups = {}
    for language in wanted:
        if not (stored := select_languages(language, available)):
            raise UserError(f"{dataset.root} has no {split} captions in {language}, only in {', '.join(available)}.")
        groups[language if language in available else language_code(language)] = stored
    return groups
