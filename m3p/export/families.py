"""Each encoder family's text encoder as a model of transformers. It reads the importers' tables the other way."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad

from m3p.inputs.tokenizer import Tokenizer
from m3p.model.config import ModelConfig
from m3p.model.embeddings import Embeddings
from m3p.model.importers import bert, modernbert, siglip
from m3p.model.importers.pretrained import renamed
from m3p.model.importers.registry import IMPORTERS
from m3p.model.network import EMBEDDING_HEAD, M3P, WORD_HEAD


class Converted(NamedTuple):
    """What a checkpoint of transformers holds."""

    config: Any
    weights: dict[str, Tensor]
    heads: set[str]  # those of m3p's that are among the weights
    notes: list[str]  # for the card


def convert(model: M3P, tokenizer: Tokenizer, with_word_head: bool) -> Converted:
    """The text encoder, with the captions' language embedding folded into another embedding."""
    with torch.no_grad():
        return _FAMILIES[model.config.family](model, tokenizer, with_word_head and WORD_HEAD in model.head_names)


def _bert(model: M3P, tokenizer: Tokenizer, mlm: bool) -> Converted:
    config = model.config
    model_type = config.source_type or ("bert" if tokenizer.special.cls_token == "[CLS]" else "xlm-roberta")
    is_bert = model_type == "bert"
    first_position, token_types = (0, 2) if is_bert else (tokenizer.pad + 1, 1)
    theirs = transformers.AutoConfig.for_model(
        model_type,
        **_shape(config, tokenizer) | {"max_position_embeddings": config.positions + first_position},
        type_vocab_size=token_types,
        layer_norm_eps=config.norm_eps,
        tie_word_embeddings=config.tied_words,
        hidden_dropout_prob=config.dropout,
        attention_probs_dropout_prob=config.attention_dropout,
    )
    kind = (transformers.MODEL_FOR_MASKED_LM_MAPPING if mlm else transformers.MODEL_MAPPING)[type(theirs)]
    theirs.architectures = [kind.__name__]

    text: Any = getattr(model.embeddings, "text", model.embeddings)  # the authors' layout has no part for text
    weights = _renamed(text, {"words": "word_embeddings", "norm": "LayerNorm"}, "embeddings.") | {
        "embeddings.position_embeddings.weight": pad(
            text.positions.weight + _language(model), (0, 0, first_position, 0)
        ),
        "embeddings.token_type_embeddings.weight": torch.zeros(token_types, config.width),
        **_identity("pooler.dense", config.width),
    }
    for number, layer in enumerate(model.encoder.layers):
        prefix = f"encoder.layer.{number}."
        weights |= _renamed(layer, bert.LAYER_NAMES, prefix)
        weights |= _split_qkv(layer, f"{prefix}attention.self.", "query", "key", "value")
    notes = ["m3p trains no pooler, so its weights here are the identity."]
    if not mlm:
        return Converted(theirs, weights, set(), notes)

    dense, norm = IMPORTERS[model_type].head_names  # type: ignore[attr-defined]
    head = "cls.predictions" if is_bert else "lm_head"
    weights = {f"{kind.base_model_prefix}.{name}": each for name, each in weights.items()}
    weights |= _renamed(model.word_head.transform, {"dense": dense, "norm": norm})
    weights[f"{head}.bias"] = model.word_head.bias
    if not config.tied_words:
        weights |= dict(model.word_head.named_parameters(f"{head}.decoder", recurse=False))
    return Converted(theirs, weights, {WORD_HEAD}, notes)


def _modernbert(model: M3P, tokenizer: Tokenizer, mlm: bool) -> Converted:
    config = model.config
    assert config.rotary is not None
    kinds = ["full_attention" if each.window is None else "sliding_attention" for each in config.rotary]
    theirs = transformers.ModernBertConfig(
        **_shape(config, tokenizer),
        architectures=["ModernBertForMaskedLM" if mlm else "ModernBertModel"],
        cls_token_id=tokenizer.start,
        sep_token_id=tokenizer.end,
        norm_eps=config.norm_eps,
        tie_word_embeddings=config.tied_words,
        layer_types=kinds,
        local_attention=2 * max(each.window or 1 for each in config.rotary),
        rope_parameters={
            kind: {"rope_type": "default", "rope_theta": each.theta}
            for kind, each in zip(kinds, config.rotary, strict=True)
        },
    )
    weights = _renamed(model, {ours: name for ours, name in modernbert.TRUNK_NAMES.items() if "regions" not in ours})
    # A tied head then adds one constant to all of a token's logits, which changes no probability.
    weights["embeddings.tok_embeddings.weight"] = model.embeddings.words.weight + _language(model)
    for number, layer in enumerate(model.encoder.layers):
        weights |= _renamed(layer, modernbert.LAYER_NAMES, f"layers.{number}.")
    if not mlm:
        return Converted(theirs, weights, set(), [])

    weights = {f"model.{name}": each for name, each in weights.items()}
    weights |= dict(model.word_head.transform.named_parameters("head")) | {"decoder.bias": model.word_head.bias}
    if not config.tied_words:
        weights["decoder.weight"] = model.word_head.weight
    return Converted(theirs, weights, {WORD_HEAD}, [])


def _siglip(model: M3P, tokenizer: Tokenizer, mlm: bool) -> Converted:
    config, embeds = model.config, EMBEDDING_HEAD in model.head_names
    theirs = transformers.SiglipTextConfig(
        **_shape(config, tokenizer), architectures=["SiglipTextModel"], layer_norm_eps=config.norm_eps
    )
    names = {ours: name for ours, name in siglip.NAMES.items() if embeds or EMBEDDING_HEAD not in ours}
    weights = _identity("head", config.width) | _renamed(model, names)
    weights["embeddings.position_embedding.weight"] = weights["embeddings.position_embedding.weight"] + _language(model)
    for number, layer in enumerate(model.encoder.layers):
        prefix = f"encoder.layers.{number}."
        weights |= _renamed(layer, siglip.LAYER_NAMES, prefix)
        weights |= _split_qkv(layer, f"{prefix}self_attn.", "q_proj", "k_proj", "v_proj")
    notes = [
        "`AutoModel` has no entry for a SigLIP text tower alone, so use `SiglipTextModel`.",
        f'Tokenise with `padding="max_length", truncation=True`: it computes in all {config.positions} positions.',
        "`pooler_output` is the caption's embedding, before it is scaled to length 1."
        if embeds
        else "It has no caption embedding, so `pooler_output` is just the last position's state.",
    ]
    if mlm:
        notes.append("transformers has no MLM head for SigLIP.")
    return Converted(theirs, weights, {EMBEDDING_HEAD} & model.head_names, notes)


_FAMILIES: dict[str, Callable[[M3P, Tokenizer, bool], Converted]] = {
    "bert": _bert,
    "modernbert": _modernbert,
    "siglip": _siglip,
}


def _shape(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "vocab_size": config.vocabulary,
        "max_position_embeddings": config.positions,
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "intermediate_size": config.feed_forward,
        "pad_token_id": tokenizer.pad,
        "bos_token_id": tokenizer.start,
        "eos_token_id": tokenizer.end,
        "dtype": "float32",
    }


def _language(model: M3P) -> Tensor:
    """[width]: the embedding that every token of a caption gets. The authors' layout has none."""
    if not isinstance(model.embeddings, Embeddings):
        return torch.zeros(model.config.width)
    return model.embeddings.text.languages.weight[model.config.languages.index(model.config.caption_language)]


def _renamed(source: nn.Module, names: Mapping[str, str], prefix: str = "") -> dict[str, Tensor]:
    """The weights of `source`'s submodules. `names` maps each of ours to theirs, which follows `prefix`."""
    return renamed(source, {theirs: ours for ours, theirs in names.items()}, prefix)


def _split_qkv(layer: Any, prefix: str, *names: str) -> dict[str, Tensor]:
    return {
        f"{prefix}{name}.{kind}": part
        for kind, joined in layer.qkv.named_parameters()
        for name, part in zip(names, joined.chunk(3), strict=True)
    }


def _identity(name: str, width: int) -> dict[str, Tensor]:
    """For a linear layer that transformers would otherwise fill at random."""
    return {f"{name}.weight": torch.eye(width), f"{name}.bias": torch.zeros(width)}
