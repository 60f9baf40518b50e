"""The network's shape: `config.json` of a checkpoint or an exported model."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from m3p.inputs.extractor import PRECOMPUTED, ExtractorInfo, unnamed_dump
from m3p.utils.errors import UserError

# What a model takes over from the one it starts from.
SHAPE = (
    "family",
    "source_type",
    "rotary",
    "pad_token",
    "vocabulary",
    "positions",
    "layers",
    "width",
    "heads",
    "feed_forward",
    "norm_eps",
    "tied_words",
    "regions_first",
)

Pooling = Literal["mean", "max"]


class Architecture(NamedTuple):
    """How an encoder family's layers are built."""

    pre_norm: bool
    activation: Literal["gelu", "gelu_tanh", "geglu"]
    bias: bool  # in linear layers and norms
    embedding_norm: bool


ARCHITECTURES = {
    "bert": Architecture(pre_norm=False, activation="gelu", bias=True, embedding_norm=True),
    "modernbert": Architecture(pre_norm=True, activation="geglu", bias=False, embedding_norm=True),
    "siglip": Architecture(pre_norm=True, activation="gelu_tanh", bias=True, embedding_norm=False),
}


@dataclass(frozen=True)
class Rotary:
    """One layer's rotary position embedding (RoPE)."""

    theta: float
    window: int | None  # how far a token attends to either side; None is the whole sequence


@dataclass(frozen=True)
class Concat:
    alpha: float = 0.5  # the text's weight; the image has the rest
    pooling: Pooling = "mean"  # of the regions


@dataclass(frozen=True)
class Hubness:
    """A penalty on captions that suit many images, which would otherwise crowd the top of every image's ranking."""

    weight: float
    images: int  # how many training images the embedding head keeps, to measure that against


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that decides a model's weights and how it reads its input."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}  # as for every other stored record

    format: str = "m3p-model"
    version: int = 2

    family: Literal["bert", "modernbert", "siglip"] = "bert"
    # The `model_type` of the checkpoint that it descends from, for exporting. Under that name, transformers would
    # take this folder for one of its own, and load it with random weights.
    source_type: str | None = None
    vocabulary: int
    positions: int
    layers: int
    width: int
    heads: int
    feed_forward: int
    norm_eps: float
    tied_words: bool
    rotary: list[Rotary] | None = None  # by layer, in place of learned positions
    pad_token: int | None = None  # if set, every text is padded to `positions` with it, as SigLIP needs
    regions_first: bool = False  # the layout of the authors' released checkpoint
    concat: Concat | None = None  # without it, text and regions go through the encoder together
    image_embedding: Literal["encoder", "direct"] = "encoder"

    dropout: float
    attention_dropout: float
    temperature: float
    match_weight: float = 0.5  # of the matching head in reranking, chosen on val; version 1 had only this value
    hubness: Hubness | None = None

    languages: list[str]
    # Every caption gets this language's embedding, so that one in any language, or in several, needs no label.
    caption_language: str
    max_caption_tokens: int
    objectives: list[str]  # of the run that made it; only for the reader
    extractor: ExtractorInfo | None

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.family]

    @property
    def embedding_positions(self) -> list[int] | None:
        """Those of a caption whose mean state gives its embedding. None is all of them."""
        return None if self.pad_token is None else [0]

    @property
    def direct_images(self) -> bool:
        return self.image_embedding == "direct" and self.extractor is not None

    def text_rows(self, tokens: np.ndarray) -> np.ndarray:
        """The rows that the encoder spends on texts of so many tokens."""
        return tokens if self.pad_token is None else self.positions * (tokens > 0)

    def check_regions(self, extractor: ExtractorInfo, model: str, data: str) -> None:
        """Refuses another extractor's. Only the views may differ. `model` and `data` name the two in the message."""
        if self.extractor and extractor.with_one_view() == self.extractor.with_one_view():
            return
        takes_any_dump = self.extractor == unnamed_dump(extractor.feature_dim)
        if takes_any_dump and extractor.detector == PRECOMPUTED:
            return
        message = f"{model} was trained on regions from {self.extractor}, but those of {data} are from {extractor}."
        if self.extractor and extractor.detector == self.extractor.detector == PRECOMPUTED:
            message += " If one detector made both, give m3p prepare regions the same --detector name."
        elif takes_any_dump:
            message += " If that is the authors' detector, run m3p import again with --regions."
        raise UserError(message)
