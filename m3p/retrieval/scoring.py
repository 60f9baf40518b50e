"""Running the model over captions and images: apart for embeddings, or together for the matching head.

Ranks take whole chunks in turn, so the results do not depend on how many there are. `images` may be a lazy sequence:
only the regions of the current chunk are held.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from m3p.data.packing import Packed, RegionTable, View, pack
from m3p.data.samples import Regions
from m3p.distributed.context import DistributedContext
from m3p.inputs.sequences import to_device
from m3p.inputs.tokenizer import Tokenizer
from m3p.model.heads import DirectEmbeddingHead
from m3p.model.network import M3P
from m3p.utils.hardware import inference_precision

T = TypeVar("T")

CHUNK = 256  # sequences in one pass
CHUNK_TOKENS = 64 * CHUNK  # caption tokens in one pass, so that long captions need no more memory
IMAGE_CHUNK = 64  # images embedded in one pass; at 100 x 2,048 values, each takes 4 MB on its way in
IMAGES_AT_ONCE = 16  # when matching; an image is projected once for all its pairs in a pass
FEWEST_TOKENS = 3  # the start token, a word and the end token


class Captions(NamedTuple):
    """Tokenised captions. Equal ones share a view, so that rounding never breaks their tie."""

    views: list[View]  # shortest first
    rows: np.ndarray  # [captions]: each one's view
    lengths: np.ndarray  # [captions]: its tokens before any were cut


class LazyRegions(Sequence[Regions]):
    """The regions of some images, each read only when it is asked for."""

    def __init__(self, read: Callable[[int], Regions], images: Sequence[int]) -> None:
        self._read, self._images = read, images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, place: int) -> Regions:  # type: ignore[override]
        return self._read(self._images[place])


@dataclass(frozen=True)
class Scorer:
    """A model in eval mode, with its work shared among the ranks. All ranks must make the same calls."""

    model: M3P
    tokenizer: Tokenizer
    distributed: DistributedContext
    max_tokens: int | None = None  # to cut captions shorter than the model's positions
    fp32: bool = False  # even where the device has bf16

    def token_limit(self, images: Sequence[Regions] = ()) -> int:
        """How many tokens of a caption the model reads: alone, or paired with any of `images`."""
        config = self.model.config
        # The authors' layout numbers regions and tokens together.
        taken = max((len(each.boxes) for each in images), default=0) if config.regions_first else 0
        return max(FEWEST_TOKENS, min(config.positions - taken, self.max_tokens or config.positions))

    def distinct(self, captions: Sequence[str]) -> Captions:
        """Tokenise captions, whole up to the token limit."""
        config, limit = self.model.config, self.token_limit()
        whole = [self.tokenizer.encode(caption, sys.maxsize) for caption in captions]
        encoded = [tuple(_cut(tokens, limit).tolist()) for tokens in whole]
        rows = {tokens: row for row, tokens in enumerate(sorted(set(encoded), key=lambda each: (len(each), each)))}
        language = config.languages.index(config.caption_language)
        return Captions(
            views=[View(np.array(tokens), language) for tokens in rows],
            rows=np.array([rows[each] for each in encoded], int),
            lengths=np.array([len(tokens) for tokens in whole], int),
        )

    def embed_captions(self, captions: Sequence[View], label: str = "") -> Tensor:
        """Unit vectors, as [captions, width]."""
        return self._embed(captions, (), CHUNK, f"embed captions {label}")

    def embed_images(self, images: Sequence[Regions]) -> Tensor:
        """Unit vectors, as [images, width]."""
        return self._embed([View.of_image(image) for image in range(len(images))], images, IMAGE_CHUNK, "embed images")

    def similarity(self, captions: Tensor, images: Tensor) -> np.ndarray:
        """[captions, images], from their embeddings."""
        return self.similarity_from_cosines(captions, captions @ images.T)

    def similarity_from_cosines(self, captions: Tensor, cosines: Tensor) -> np.ndarray:
        """In place: [captions, images] over the temperature, less each caption's hubness if the model corrects it."""
        config = self.model.config
        cosines.div_(config.temperature)
        if config.hubness:
            logits = (chunk @ self._reference_images.T / config.temperature for chunk in captions.split(CHUNK))
            hubness = torch.cat([each.logsumexp(1) for each in logits]) - math.log(config.hubness.images)
            cosines.sub_(config.hubness.weight * hubness[:, None])
        return cosines.numpy()

    @cached_property
    @torch.no_grad()
    def _reference_images(self) -> Tensor:
        head = self.model.embedding_head
        assert isinstance(head, DirectEmbeddingHead)
        return head.embed_reference_images().cpu()

    def match(self, captions: Sequence[View], images: Sequence[Regions], wanted: np.ndarray, label: str) -> np.ndarray:
        """[captions, images]: the matching head's logit where `wanted` is true, and 0 elsewhere."""
        logits = np.zeros(wanted.shape, np.float32)
        # A few images at a time, since a list of all the pairs would be several times larger than their logits.
        for first in self._progress(range(0, len(images), IMAGES_AT_ONCE), f"match {label}"):
            rows, columns = np.nonzero(wanted[:, first : first + IMAGES_AT_ONCE])
            logits[rows, first + columns] = self.match_pairs(captions, images, rows, first + columns, label)
        return logits

    @torch.no_grad()
    def match_pairs(
        self, captions: Sequence[View], images: Sequence[Regions], rows: np.ndarray, columns: np.ndarray, label: str
    ) -> np.ndarray:
        """[pairs]: the matching head's logit for each caption of `rows` with the image at that place in `columns`."""
        group = columns // IMAGES_AT_ONCE
        order, tokens = np.lexsort((columns, rows, group)), self._token_counts(captions)[rows]
        groups = np.split(order, np.flatnonzero(np.diff(group[order])) + 1)
        chunks = [pairs[chunk] for pairs in groups for chunk in _chunks(tokens[pairs], CHUNK)]
        regions, logits = lru_cache(IMAGES_AT_ONCE)(images.__getitem__), torch.zeros(len(rows))
        with self.distributed.together():  # only one rank may meet a damaged shard
            for pairs in self._my_share(chunks, f"match {label}"):
                shown = {image: regions(image) for image in dict.fromkeys(columns[pairs].tolist())}
                limits = {image: self.token_limit([its]) for image, its in shown.items()}
                views = [
                    View(_cut(captions[row].tokens, limits[image]), captions[row].language, image)
                    for row, image in zip(rows[pairs].tolist(), columns[pairs].tolist(), strict=True)
                ]
                packed = self._pack(views, shown)
                with self._precision():
                    states = self.model(packed.sequences, torch.from_numpy(packed.starts).to(self.distributed.device))
                    logits[pairs] = self.model.match_head(states).cpu()
        return self.distributed.sum(logits).numpy()

    @torch.no_grad()
    def _embed(self, views: Sequence[View], images: Sequence[Regions], most: int, label: str) -> Tensor:
        embeddings = torch.zeros(len(views), self.model.config.width)
        with self.distributed.together():
            for places in self._my_share(list(_chunks(self._token_counts(views), most)), label):
                chunk = views[places]
                shown = {view.image: images[view.image] for view in chunk if view.image is not None}
                with self._precision():
                    embeddings[places] = self._embed_chunk(chunk, shown)
        return self.distributed.sum(embeddings)

    def _embed_chunk(self, views: Sequence[View], images: dict[int, Regions]) -> Tensor:
        """`views` are all captions, or all images."""
        head, device = self.model.embedding_head, self.distributed.device
        if images and self.model.config.direct_images:
            table = RegionTable.of(images)
            bounds = torch.tensor([(rows.start, rows.stop) for rows in table.rows.values()], device=device)
            nothing = torch.empty(0, self.model.config.width, device=device)
            return head(nothing, bounds.new_empty(0), 0, (table.features.to(device), bounds))
        packed, positions = self._pack(views, images), None if images else self.model.config.embedding_positions
        rows, owners = (each.to(device) for each in packed.pooling(range(len(views)), positions))
        return head(self.model(packed.sequences, rows), owners, *((0, len(views)) if images else (len(views),)))

    def _precision(self) -> torch.autocast:
        """bf16 where the device has it, except for the authors' layout on a CPU.

        Its matching head reads a region's state, where bf16 can round away a change of one word in a long caption.
        A GPU keeps bf16, as it needs half precision for its attention kernel to be fast.
        """
        device = self.distributed.device
        if self.fp32 or (self.model.config.regions_first and device.type == "cpu"):
            return torch.autocast(device.type, enabled=False)
        return inference_precision(device)

    def _token_counts(self, views: Sequence[View]) -> np.ndarray:
        """As the encoder will see them."""
        return self.model.config.text_rows(np.array([len(view.tokens) for view in views], int))

    def _pack(self, views: Sequence[View], images: dict[int, Regions]) -> Packed:
        packed = pack(views, RegionTable.of(images))
        return packed._replace(sequences=to_device(packed.sequences, self.distributed.device))

    def _my_share(self, chunks: Sequence[T], label: str) -> Iterator[T]:
        return self._progress(chunks[self.distributed.rank :: self.distributed.world_size], label)

    def _progress(self, chunks: Sequence[T], label: str) -> Iterator[T]:
        yield from tqdm(
            chunks, label, unit="chunk", delay=2, mininterval=2, leave=False, disable=not self.distributed.is_main
        )


def _cut(tokens: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` tokens, of which the last is still the end token."""
    return tokens if len(tokens) <= limit else np.append(tokens[: limit - 1], tokens[-1])


def _chunks(tokens: np.ndarray, most: int) -> Iterator[slice]:
    """Runs of up to `most` sequences that fit one pass, given each one's number of tokens."""
    start = 0
    while start < len(tokens):
        fitting = np.count_nonzero(tokens[start : start + most].cumsum() <= CHUNK_TOKENS)
        yield slice(start, start := start + max(1, int(fitting)))
