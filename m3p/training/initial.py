"""The model that a run starts or resumes with."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from m3p.config.settings import Settings
from m3p.data.corpus import Corpus
from m3p.data.requests import Encoding
from m3p.data.samples import Regions
from m3p.inputs.tokenizer import Tokenizer
from m3p.model.config import Concat, Hubness, ModelConfig
from m3p.model.embeddings import Embeddings
from m3p.model.folder import StoredModel
from m3p.model.heads import DirectEmbeddingHead, image_vector
from m3p.model.importers.exported import ExportedModel
from m3p.model.importers.pretrained import Pretrained
from m3p.model.importers.registry import open_pretrained
from m3p.model.network import EMBEDDING_HEAD, M3P, MATCH_HEAD, heads_among
from m3p.objectives.base import Objective
from m3p.runs.naming import NamedModel, find_model, is_ours
from m3p.utils.errors import UserError

log = logging.getLogger(__name__)

REFERENCE_IMAGES = f"{EMBEDDING_HEAD}.reference_images"
MOST_REFERENCE_IMAGES = 8192


class InitialModel(NamedTuple):
    """What a new run starts with."""

    model: M3P
    tokenizer: Tokenizer
    new_weights: list[str]  # the names of those that `model.init` lacks
    init: NamedModel | None  # if `model.init` is an m3p model


def build_model(config: ModelConfig, objectives: Sequence[Objective]) -> M3P:
    """With new weights, and each objective's head."""
    model = M3P(config)
    for objective in objectives:
        if objective.head_name not in model.head_names and (head := objective.build_head(model)) is not None:
            if buffers := sorted(head.state_dict().keys() & dict(head.named_buffers()).keys()):
                raise UserError(
                    f"The head of {objective.name} has the buffer {buffers[0]}, which would differ between ranks and "
                    "not resume exactly. Use a layer without running statistics, or a parameter that needs no gradient."
                )
            model.add_module(objective.head_name, head)
    return model


def resumed_model(checkpoint: Path, objectives: Sequence[Objective]) -> tuple[M3P, Tokenizer]:
    stored = StoredModel(checkpoint)
    return stored.restore(build_model(stored.config, objectives)), stored.tokenizer


def initial_model(settings: Settings, corpus: Corpus, objectives: Sequence[Objective]) -> InitialModel:
    """From `model.init`, or from scratch."""
    chosen, data = settings.model, settings.data
    longest = max(data.max_caption_tokens, data.max_text_tokens if corpus.streams.keys() - {"pairs"} else 0)
    languages, caption_language = corpus.languages, corpus.caption_language
    extractor = corpus.regions.manifest.extractor if corpus.regions else None
    source: ExportedModel | Pretrained | None = None
    earlier: ModelConfig | None = None
    init = find_model(chosen.init) if chosen.init and is_ours(chosen.init) else None
    if chosen.init is None:
        tokenizer = corpus.tokenizer()
    elif init:
        source = ExportedModel(init.folder, chosen.layers)
        tokenizer, earlier = source.tokenizer, source.config
        languages, caption_language = list(dict.fromkeys([*earlier.languages, *languages])), earlier.caption_language
    else:
        source = open_pretrained(chosen.init, chosen.layers)
        tokenizer = source.tokenizer

    embeds = isinstance(source, ExportedModel) and EMBEDDING_HEAD in heads_among(source.weights)
    config = ModelConfig(
        **source.shape() if source else _scratch_shape(settings, tokenizer.size, longest),
        concat=_concat(settings, earlier.concat if earlier else None),
        image_embedding=chosen.image_embedding or (earlier.image_embedding if earlier and embeds else "direct"),
        dropout=chosen.dropout,
        attention_dropout=chosen.attention_dropout,
        temperature=chosen.temperature,
        match_weight=0,
        languages=languages,
        caption_language=caption_language,
        max_caption_tokens=data.max_caption_tokens,
        objectives=[objective.name for objective in objectives],
        extractor=extractor or (earlier.extractor if earlier else None),
    )
    if earlier and embeds and not extractor and config.image_embedding != earlier.image_embedding:
        raise UserError("A run without images cannot train another model.image_embedding than that of model.init.")
    if config.regions_first and (config.concat or not extractor):
        raise UserError(f"{chosen.init} has the authors' layout, which trains only on pairs, with model.fusion=joint.")
    if longest > config.positions:
        raise UserError(
            f"{chosen.init} has {config.positions} positions; lower data.max_text_tokens or data.max_caption_tokens."
        )
    if tokenizer.size > config.vocabulary:
        raise UserError(f"{chosen.init} has {tokenizer.size} tokens, but embeddings for only {config.vocabulary}.")

    reference_images = None
    if chosen.hubness_correction:
        reference_images = _reference_images(corpus, config, objectives)
        config = replace(config, hubness=Hubness(chosen.hubness_correction, len(reference_images)))
    elif earlier and not extractor:
        config = replace(config, hubness=earlier.hubness)

    torch.manual_seed(settings.seed)
    model = build_model(config, objectives)
    if reference_images is not None:
        model.get_parameter(REFERENCE_IMAGES).copy_(reference_images)
        if isinstance(source, ExportedModel):
            source.weights[REFERENCE_IMAGES] = reference_images  # in place of any of its own
    if isinstance(source, ExportedModel) and not extractor:
        model.add_heads_of(source.weights)  # text alone cannot train the retrieval heads, so they are carried along
    if config.concat:
        _check_concat(model, objectives)
    if paired := corpus.paired_streams():
        _standardise(model, [image for stream in paired for image in stream.sample_images()])
    return InitialModel(model, tokenizer, source.copy_into(model) if source else [], init)


def encoding_of(config: ModelConfig, tokenizer: Tokenizer) -> Encoding:
    return Encoding(
        tokenizer, config.languages, config.caption_language, config.direct_images, config.embedding_positions
    )


def _features(image: Regions) -> torch.Tensor:
    return torch.from_numpy(image.features.astype("float32"))


def _reference_images(corpus: Corpus, config: ModelConfig, objectives: Sequence[Objective]) -> torch.Tensor:
    """[images, feature_dim]: some of the training images of each source."""
    streams, embeds = corpus.paired_streams(), any(each.head_name == EMBEDDING_HEAD for each in objectives)
    if not (streams and embeds and config.extractor and config.direct_images):
        raise UserError("model.hubness_correction needs objectives.contrastive and model.image_embedding=direct.")
    images = (image for stream in streams for image in stream.sample_images(MOST_REFERENCE_IMAGES // len(streams)))
    return torch.stack([image_vector(_features(image), config.extractor) for image in images])


def _standardise(model: M3P, images: Sequence[Regions]) -> None:
    features = [_features(image) for image in images]
    if isinstance(model.embeddings, Embeddings) and model.embeddings.regions:
        model.embeddings.regions.standardise(torch.cat(features))
    if isinstance(head := getattr(model, EMBEDDING_HEAD, None), DirectEmbeddingHead):
        head.standardise(features)


def freeze_untrained(model: M3P, settings: Settings, objectives: Sequence[Objective], has_images: bool) -> None:
    """Freezes the words if asked, and whatever no objective reaches, which weight decay would otherwise shrink."""
    idle = [model.get_submodule(name) for name in model.head_names - {each.head_name for each in objectives}]
    if not has_images:
        idle += [part for part in (getattr(model.embeddings, "regions", None), model.concatenation) if part]
    for part in idle:
        part.requires_grad_(False)
    model.embeddings.words.requires_grad_(not settings.model.freeze_words)  # last, as an idle head may share them


def _concat(settings: Settings, inherited: Concat | None) -> Concat | None:
    chosen = settings.model
    if chosen.fusion == "joint" or not (chosen.fusion or inherited):
        return None
    given = {"alpha": chosen.concat_alpha, "pooling": chosen.concat_pooling}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value}
    return replace(inherited or Concat(), **changes)


def _check_concat(model: M3P, objectives: Sequence[Objective]) -> None:
    if joint := [objective.name for objective in objectives if objective.needs_joint_encoder]:
        raise UserError(f"With model.fusion=concat, words never see regions. Set objectives.{joint[0]}.enabled=false.")
    if MATCH_HEAD not in model.head_names:
        raise UserError("model.fusion=concat is a kind of matching head, so it needs objectives.mc_vlm.enabled=true.")
    log.info("The concatenation baseline trains with %s.", ", ".join(objective.name for objective in objectives))


def _scratch_shape(settings: Settings, vocabulary: int, positions: int) -> dict[str, Any]:
    chosen = settings.model
    assert chosen.width is not None
    return {
        "vocabulary": vocabulary,
        "positions": positions,
        "layers": chosen.layers,
        "width": chosen.width,
        "heads": chosen.heads,
        "feed_forward": 4 * chosen.width,
        "norm_eps": 1e-5,
        "tied_words": True,
    }
