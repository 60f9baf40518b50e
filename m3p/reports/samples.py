"""A page of the first training samples, as the batch builder shows them to the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from m3p.config.settings import Settings
from m3p.data.collate import ALL_POSITIONS, MicroBatch
from m3p.data.corpus import Corpus
from m3p.data.requests import Encoding
from m3p.data.samples import Switch
from m3p.data.storage.regions import RegionStore
from m3p.ingest.plan import photo_folder
from m3p.inputs.tokenizer import Tokenizer
from m3p.objectives.masked_lm import MaskedLM
from m3p.objectives.registry import build_objectives
from m3p.reports.render import render, thumbnail

GOLDEN_ANGLE = 137  # between hues, so that any number of languages get distinct ones


class Token(NamedTuple):
    """One token of a sample."""

    text: str
    language: str | None  # that it was switched into
    shown_as: str | None  # if it is to be predicted


class _Masking(NamedTuple):
    """What the objectives hide of one sample."""

    shown: np.ndarray | None  # the token ids that the model sees, if any are masked
    original: np.ndarray | None
    words: list[int]  # the positions to predict
    regions: list[int]


def _masking(batch: MicroBatch, word_objectives: set[str]) -> _Masking:
    """`batch` holds one sample."""
    views, found = batch.views, _Masking(None, None, [], [])
    for name, requests in batch.requests.items():
        if len(requests.views) != 1 or requests.position_counts[0] == ALL_POSITIONS:
            continue
        start, count = views.token_counts[: requests.views[0]].sum(), views.token_counts[requests.views[0]]
        if name in word_objectives:
            shown = views.tokens[start : start + count]
            (original := shown.copy())[requests.positions] = requests.targets
            found = found._replace(shown=shown, original=original, words=requests.positions.tolist())
        found.regions.extend((requests.positions[requests.positions > count] - count - 1).tolist())
    return found


def _tokens(text: str, switches: Sequence[Switch], masking: _Masking, tokenizer: Tokenizer, limit: int) -> list[Token]:
    encoding, first, count = tokenizer.backend.encode(text, add_special_tokens=False), 0, limit - 2
    shown = {}
    if masking.shown is not None and masking.original is not None:
        # The model may be shown a later piece of a long line.
        whole, piece = tokenizer.encode(text, len(encoding.ids) + 2)[1:-1], masking.original[1:-1]
        windows = np.lib.stride_tricks.sliding_window_view(whole, count := len(piece))
        first = int((windows == piece).all(1).argmax())
        shown = {first + place - 1: tokenizer.backend.id_to_token(masking.shown[place]) for place in masking.words}
    return [
        Token(
            token,
            next((each.language for each in switches if each.start < stop and start < each.stop), None),
            shown.get(place),
        )
        for place, (token, (start, stop)) in enumerate(zip(encoding.tokens, encoding.offsets, strict=True))
        if first <= place < first + count
    ]


def _image(image: int, masked: Sequence[int], regions: RegionStore, photos: Path | None) -> dict[str, Any]:
    described, boxes = regions.description(image), regions[image].boxes
    is_masked = np.isin(np.arange(len(boxes)), masked).tolist()
    return {
        **described,
        "photo": thumbnail(photos, described["name"]),
        "boxes": sorted(zip(is_masked, (100 * boxes).tolist(), strict=True)),  # the masked ones on top
    }


def render_samples(settings: Settings, tokenizer: Tokenizer, count: int, photos: Path | None) -> tuple[str, int]:
    """The page, and how many of its photos were not found."""
    objectives, data = build_objectives(settings), settings.data
    corpus, word_objectives = (
        Corpus(settings, objectives),
        {each.name for each in objectives if isinstance(each, MaskedLM)},
    )
    build = corpus.training(Encoding(tokenizer, corpus.languages, corpus.caption_language))

    def first_samples(stream: str) -> list[tuple[Any, _Masking]]:
        batches = (build({stream: range(n, n + 1)}) for n in range(count if stream in corpus.streams else 0))
        return [(batch.samples[stream].items[0], _masking(batch, word_objectives)) for batch in batches]

    pairs, switched = [], set()
    if isinstance(corpus.regions, RegionStore):
        photos = photos or photo_folder(corpus.regions.folder)
        for pair, masking in first_samples("pairs"):
            tokens = _tokens(pair.text, pair.switches, masking, tokenizer, data.max_caption_tokens)
            image = _image(pair.image, masking.regions, corpus.regions, photos)
            pairs.append({**image, "original": pair.original, "tokens": tokens})
            switched |= {switch.language for switch in pair.switches}
    texts = [
        (line.language, _tokens(line.text, [], masking, tokenizer, data.max_text_tokens))
        for line, masking in first_samples("texts")
    ]
    hues = {language: (210 + GOLDEN_ANGLE * number) % 360 for number, language in enumerate(sorted(switched))}
    page = render(
        "samples.html", title=corpus.sources[0].dataset.root.resolve().name, pairs=pairs, texts=texts, hues=hues
    )
    return page, sum(pair["photo"] is None for pair in pairs)
