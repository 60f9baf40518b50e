"""A trained model, ready for text in any language and for photos."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from m3p.data.samples import Regions
from m3p.distributed.context import DistributedContext
from m3p.distributed.ranks import RankInfo
from m3p.inference.nearest import Nearest
from m3p.ingest.decoding import load_batches
from m3p.ingest.detector import Detector, recorded_detector
from m3p.ingest.textfile import checked, tidy
from m3p.inputs.tokenizer import Tokenizer
from m3p.model.folder import load_model, save_model
from m3p.model.network import M3P
from m3p.retrieval.ranking import Ranking
from m3p.retrieval.scoring import Captions, LazyRegions, Scorer
from m3p.runs.naming import NamedModel, find_model
from m3p.utils.errors import UserError
from m3p.utils.files import new_folder
from m3p.utils.hardware import default_device

log = logging.getLogger(__name__)

Photo: TypeAlias = str | PathLike[str] | Image.Image

PHOTOS_AT_ONCE = 16


@dataclass(frozen=True)
class Hit:
    """A photo that a search found."""

    number: int  # the photo's place among those searched
    file: Path | None  # None for a PIL image
    score: float


class Candidates(NamedTuple):
    """Photos to search, by their number."""

    size: int
    nearest: Nearest | None  # if the model has embeddings
    regions: Callable[[int], Regions]


class Retriever:
    """A model that embeds, scores and searches texts and photos. docs/search.md shows its use."""

    def __init__(self, network: M3P, tokenizer: Tokenizer, provenance: Mapping[str, bytes] = {}) -> None:
        """`provenance` holds the model's card and other records by their file names, for `save_pretrained`."""
        self.network, self.tokenizer, self.config = network.eval(), tokenizer, network.config
        self._provenance = provenance
        self._ranking = Ranking().for_model(network)
        self._scorer = Scorer(network, tokenizer, DistributedContext(RankInfo(), next(network.parameters()).device))
        self.embeds, self.matches = self._ranking.embeds, self._ranking.matches

    @classmethod
    def from_pretrained(
        cls, name: str | PathLike[str], *, revision: str | None = None, device: str | torch.device | None = None
    ) -> Self:
        """Load a model's folder, a run, a checkpoint or a hub name. It takes the GPU if there is one."""
        return cls.of(find_model(name, revision=revision), device)

    @classmethod
    def of(cls, model: NamedModel, device: str | torch.device | None = None) -> Self:
        """The same for a model that has been found."""
        network, tokenizer = load_model(model.folder)
        return cls(network.to(device or default_device()), tokenizer, model.provenance())

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write the model to a new or empty folder."""
        with new_folder(Path(folder)) as scratch:
            weights = {name: each.detach().cpu() for name, each in self.network.named_parameters()}
            save_model(scratch, self.config, weights, self.tokenizer)
            for name, content in self._provenance.items():
                (scratch / name).write_bytes(content)

    def encode_text(self, texts: str | Iterable[str], *, precision: Literal["fp32", "auto"] = "fp32") -> np.ndarray:
        """Unit vectors, as [texts, width], or as [width] for a lone string.

        In fp32 they are those of an export to sentence-transformers. `auto` is bf16 where the hardware has it.
        """
        if precision not in ("fp32", "auto"):
            raise UserError(f"precision must be fp32 or auto, not {precision!r}.")
        self._require_embeddings()
        scorer = replace(self._scorer, fp32=precision == "fp32")
        views, rows, _ = self._tokenise([texts] if isinstance(texts, str) else list(texts))
        return scorer.embed_captions(views).numpy()[rows[0] if isinstance(texts, str) else rows]

    def encode_images(self, photos: Photo | Iterable[Photo]) -> np.ndarray:
        """Unit vectors in the same space, as [photos, width], or as [width] for a lone photo."""
        batches = [self.encode_regions(batch) for batch in self._detect(_listed(photos))]
        found = np.concatenate([self.encode_regions([]), *batches])
        return found if isinstance(photos, Iterable) and not isinstance(photos, str) else found[0]

    def encode_regions(self, regions: Sequence[Regions]) -> np.ndarray:
        """Unit vectors of images whose regions have been detected, as [images, width]."""
        self._require_embeddings()
        return self._scorer.embed_images(regions).numpy()

    def score(self, texts: str | Iterable[str], photos: Photo | Iterable[Photo]) -> np.ndarray:
        """The score that `search` orders by, for each text and the photo at its place. A lone string goes with all."""
        photos = _listed(photos)
        texts = [texts] * len(photos) if isinstance(texts, str) else list(texts)
        if len(texts) != len(photos):
            raise UserError(f"score takes pairs, but there are {len(texts)} texts and {len(photos)} photos.")
        scorer, scores = self._scorer, list[float]()
        for images in self._detect(photos):
            captions = self._tokenise(texts[len(scores) : len(scores) + len(images)], images)
            pairs, similarity = (captions.rows, np.arange(len(images))), None
            if self.embeds:
                similarity = scorer.similarity(scorer.embed_captions(captions.views), scorer.embed_images(images))[
                    pairs
                ]
            scores += self._ranking.score_pairs(scorer, captions, images, *pairs, similarity, "pairs").tolist()
        return np.array(scores, np.float32)

    def search(self, query: str, photos: Iterable[Photo], top_k: int = 10) -> list[Hit]:
        """The best photos first. Each call reads all the photos, so keep an `Index` for more than a few."""
        photos = _listed(photos)
        regions = [each for batch in self._detect(photos) for each in batch]
        nearest = Nearest(torch.from_numpy(self.encode_regions(regions))) if self.embeds else None
        files = [None if isinstance(photo, Image.Image) else Path(photo) for photo in photos]
        found = self.rank(query, Candidates(len(regions), nearest, regions.__getitem__), top_k)
        return [Hit(number, files[number], score) for number, score in found]

    def rank(self, query: str, candidates: Candidates, top_k: int) -> list[tuple[int, float]]:
        """The numbers and scores of the best candidates, ordered as evaluation orders them."""
        if top_k < 1:
            raise UserError(f"top_k must be 1 or more, not {top_k}.")
        captions = self._scorer.distinct(_tidied([query]))
        if not candidates.size:
            return []
        numbers: Sequence[int] = range(candidates.size)
        similarity = None
        if candidates.nearest:
            embedding = self._scorer.embed_captions(captions.views)
            cosines, rows = candidates.nearest(embedding[0], max(top_k, self._ranking.shortlist))
            numbers, similarity = rows.tolist(), self._scorer.similarity_from_cosines(embedding, cosines[None])
        images = LazyRegions(candidates.regions, numbers)
        self._warn_if_cut([query], captions, images)
        ranking = replace(self._ranking, shortlist=len(numbers))
        scores = ranking.rank(self._scorer, captions, images, similarity, "photos").for_captions[0]
        return [(numbers[place], float(scores[place])) for place in np.argsort(-scores, kind="stable")[:top_k]]

    @cached_property
    def detector(self) -> Detector:
        """The detector that made the model's training regions. It loads with the first photo."""
        assert self.config.extractor is not None
        return recorded_detector(self.config.extractor)

    def _detect(self, photos: Sequence[Photo]) -> Iterator[list[Regions]]:
        if not photos:
            return
        sources = enumerate(map(_source, tqdm(photos, "photos", unit="photo", delay=2, leave=False)))
        for valid, errors in load_batches(sources, self.detector.prepare, PHOTOS_AT_ONCE):
            if errors:
                raise UserError(f"Cannot read {photos[min(errors)]}: {errors[min(errors)]}.")
            yield self.detector.detect([photo.value for _, photo in valid])

    def _tokenise(self, texts: Sequence[str], images: Sequence[Regions] = ()) -> Captions:
        captions = self._scorer.distinct(_tidied(texts))
        self._warn_if_cut(texts, captions, images)
        return captions

    def _warn_if_cut(self, texts: Sequence[str], captions: Captions, images: Sequence[Regions]) -> None:
        limit = self._scorer.token_limit(images if self.matches else ())
        if len(cut := np.flatnonzero(captions.lengths > limit)):
            message = "The model reads only the first %d tokens of %d texts, such as %.40r."
            log.warning(message, limit, len(cut), texts[cut[0]])

    def _require_embeddings(self) -> None:
        if not self.embeds:
            raise UserError("The model has no embeddings, only a matching head. m3p finetune adds them.")


def _tidied(texts: Sequence[str]) -> list[str]:
    """The texts as `m3p prepare` would store them."""
    if others := [text for text in texts if not isinstance(text, str)]:
        raise TypeError(f"A text must be a string, not {type(others[0]).__name__}.")
    if not all(tidied := [tidy(checked(text, "A text")) for text in texts]):
        raise UserError("A text is empty.")
    return tidied


def _listed(photos: Photo | Iterable[Photo]) -> list[Photo]:
    return [photos] if isinstance(photos, str | PathLike | Image.Image) else list(photos)


def _source(photo: Photo) -> Path | Image.Image:
    if isinstance(photo, Image.Image):
        photo.load()  # here, since two workers could be given the same image, and loading is not thread-safe
        return photo
    if not isinstance(photo, str | PathLike):
        raise TypeError(f"A photo must be a path or a PIL image, not {type(photo).__name__}.")
    return Path(photo)
