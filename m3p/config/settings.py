"""The typed schema of a run's config. Defaults and what each key means are in configs/common.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
)
from pydantic.dataclasses import dataclass

from m3p.utils.errors import UserError
from m3p.utils.files import url_error

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)

Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Languages = Annotated[tuple[str, ...], Field(min_length=1)]
Precision = Literal["fp32", "bf16", "fp16"]
Scoring = Literal["rerank", "embeddings", "exhaustive"]

Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]
Parts = dict[Name, dict[str, Any]]  # users' classes: each a `_target_` and its own settings


def _on_a_file_system(path: Path) -> Path:
    if error := url_error(path):
        raise ValueError(error)
    return path


Folder = Annotated[Path, AfterValidator(_on_a_file_system)]


@dataclass(frozen=True, config=STRICT)
class Switching:
    alpha: Share
    beta: Share
    languages: Languages | None
    restore_case: bool


@dataclass(frozen=True, config=STRICT)
class HardNegatives:
    share: Share
    after_steps: NonNegativeInt


@dataclass(frozen=True, config=STRICT)
class Source:
    root: Folder
    weight: PositiveFloat | None = None


@dataclass(frozen=True, config=STRICT)
class Data:
    root: Folder | None
    sources: dict[Name, Source]
    caption_parts: tuple[str, ...] | None
    caption_languages: Languages
    text_languages: Languages | None
    parallel_languages: Languages | None
    regional_variants: bool
    language_smoothing: Share
    language_weights: dict[str, PositiveFloat]
    switching: Switching
    max_caption_tokens: Annotated[int, Field(ge=3)]
    max_text_tokens: Annotated[int, Field(ge=3)]
    split_long_lines: bool
    token_mask_rate: Annotated[float, Field(gt=0, le=1)]
    region_mask_rate: Annotated[float, Field(gt=0, le=1)]
    negatives: PositiveInt
    negative_group: Annotated[int, Field(ge=2)]
    hard_negatives: HardNegatives
    shuffle_window: PositiveInt
    workers: NonNegativeInt | None

    def __post_init__(self) -> None:
        if self.root is None and not self.sources:
            raise ValueError("Set data.root=PATH, or name data sets with +data.sources.NAME.root=PATH")
        if self.root is not None and self.sources:
            raise ValueError("data.sources takes the place of data.root, so name that data set as a source too")
        if len({source.weight is None for source in self.sources.values()}) > 1:
            raise ValueError("data.sources: give every source a weight, or none")


@dataclass(frozen=True, config=STRICT)
class Model:
    init: str | None
    layers: PositiveInt | None
    width: PositiveInt | None
    heads: PositiveInt | None
    dropout: BelowOne
    attention_dropout: BelowOne
    freeze_words: bool
    temperature: PositiveFloat
    hubness_correction: Share
    image_embedding: Literal["direct", "encoder"] | None
    fusion: Literal["joint", "concat"] | None
    concat_alpha: Annotated[float, Field(gt=0, lt=1)] | None
    concat_pooling: Literal["mean", "max"] | None

    def __post_init__(self) -> None:
        if (self.concat_alpha or self.concat_pooling) and self.fusion != "concat":
            raise ValueError("model.concat_alpha and model.concat_pooling need model.fusion=concat")
        if self.init is not None:
            if self.width or self.heads:
                raise ValueError("model.width and model.heads come from model.init; set them with model=scratch")
        elif not (self.layers and self.width and self.heads):
            raise ValueError("without model.init, set model.layers, model.width and model.heads")
        elif self.width % self.heads:
            raise ValueError(f"model.width={self.width} is not a multiple of model.heads={self.heads}")
        elif self.freeze_words:
            raise ValueError("model.freeze_words needs model.init, or the word embeddings would stay random")


class ObjectiveSettings(BaseModel):
    """Any other keys are the objective's own, and it checks them."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    enabled: bool = True
    weight: NonNegativeFloat = 1.0


class BatchSize(BaseModel):
    """Samples in a step over all ranks, by stream. A user's stream adds a key."""

    model_config = ConfigDict(frozen=True, extra="allow")
    __pydantic_extra__: dict[str, PositiveInt]

    pairs: PositiveInt
    texts: PositiveInt
    parallel: PositiveInt
    per_device: PositiveInt | Literal["auto"]

    def size_of(self, stream: str) -> int:
        if stream == "per_device" or stream not in (sizes := dict(self)):
            raise UserError(f"Say how many samples of {stream} a step takes, with +batch.{stream}=N.")
        return sizes[stream]


@dataclass(frozen=True, config=STRICT)
class Optim:
    lr: PositiveFloat
    word_lr_scale: PositiveFloat
    new_lr_scale: PositiveFloat
    warmup_steps: PositiveInt
    decay_steps: PositiveInt | None
    betas: tuple[BelowOne, BelowOne]
    eps: PositiveFloat
    weight_decay: NonNegativeFloat
    clip: PositiveFloat
    blend_with_init: BelowOne


@dataclass(frozen=True, config=STRICT)
class Trainer:
    max_steps: PositiveInt
    accelerator: Literal["auto", "cuda", "cpu"]
    devices: PositiveInt | None
    precision: Literal["auto", Precision]
    compile: bool
    deterministic: bool
    activation_checkpointing: bool
    offload_optimizer: bool
    log_every_n_steps: PositiveInt
    timeout_minutes: PositiveFloat
    profiler: Literal["pytorch", "simple", "advanced"] | bool | None
    callbacks: Parts


@dataclass(frozen=True, config=STRICT)
class RecallSet:
    root: Folder
    split: Literal["val", "test"] = "val"
    languages: Languages | None = None
    max_images: PositiveInt | None = None
    selects_best: bool = False

    def __post_init__(self) -> None:
        if self.selects_best and self.split == "test":
            raise ValueError("validation.recall.sets: a test split never selects the best checkpoint")


@dataclass(frozen=True, config=STRICT)
class Recall:
    enabled: bool
    languages: Languages | None
    max_images: PositiveInt
    scoring: Scoring | None
    match_weights: Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)]
    whole_captions: bool
    sets: dict[Name, RecallSet]


@dataclass(frozen=True, config=STRICT)
class Validation:
    enabled: bool
    every_steps: PositiveInt
    pairs: PositiveInt
    texts: PositiveInt
    recall: Recall


@dataclass(frozen=True, config=STRICT)
class Checkpoint:
    every_steps: PositiveInt
    every_minutes: PositiveFloat
    keep: PositiveInt
    keep_every: PositiveInt | None


@dataclass(frozen=True, config=STRICT)
class Settings:
    """All the settings of a pretraining or fine-tuning run."""

    run_dir: Folder
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    strategy: Literal["ddp", "zero1", "zero2", "zero3"]
    logger: Literal["tensorboard", "wandb", "mlflow"]
    model: Model
    data: Data
    streams: Parts
    objectives: dict[Name, ObjectiveSettings]
    batch: BatchSize
    optim: Optim
    trainer: Trainer
    validation: Validation
    checkpoint: Checkpoint

    def __post_init__(self) -> None:
        if self.trainer.offload_optimizer and self.strategy == "ddp":
            raise ValueError("trainer.offload_optimizer needs strategy=zero1, zero2 or zero3")
        if self.optim.blend_with_init and (self.model.init is None or self.strategy != "ddp"):
            raise ValueError("optim.blend_with_init needs model.init and strategy=ddp; set it to 0 otherwise")
        if (end := self.optim.decay_steps) and end < self.trainer.max_steps:
            raise ValueError(f"the rate is 0 after optim.decay_steps={end}, so raise it to trainer.max_steps")
        if self.validation.recall.sets and not self.validation.enabled:
            raise ValueError("validation.recall.sets are measured at each validation, so they need validation.enabled")
        if unknown := sorted((self.batch.model_extra or {}).keys() - self.streams.keys()):
            raise ValueError(f"batch.{unknown[0]}: there is no such key, and no stream of that name")
        if not (enabled := {name: each for name, each in self.objectives.items() if each.enabled}):
            raise ValueError("objectives: at least one must be enabled")
        if idle := [name for name, each in enabled.items() if each.weight == 0]:
            key = f"objectives.{idle[0]}"
            raise ValueError(f"{key}.weight=0 would leave its head untrained; set {key}.enabled=false")

    def to_dict(self) -> dict[str, Any]:
        return TypeAdapter(Settings).dump_python(self, mode="json")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted keys that overrides use."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
