"""Reading the M3P authors' released checkpoint. Every tensor in it is taken, left out by name, or an error."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from m3p.inputs.extractor import ExtractorInfo, unnamed_dump
from m3p.inputs.tokenizer import Tokenizer
from m3p.model.card import literal, model_card
from m3p.model.config import ModelConfig
from m3p.model.folder import CARD, save_model
from m3p.model.network import M3P, MATCH_HEAD
from m3p.utils.errors import UserError
from m3p.utils.files import new_folder
from m3p.utils.numpy_stand_ins import NUMPY_STAND_INS

MODULES = {
    "embeddings.words": "embeddings",
    "embeddings.positions": "position_embeddings",
    "embeddings.features": "image_embeddings.image_embeddings",
    "embeddings.boxes": "image_embeddings.image_location_embeddings",
    "embeddings.region_norm": "image_embeddings.LayerNorm",
    "embeddings.norm": "layer_norm_emb",
    "match_head.hidden": "pooled_layer.dense",
    "match_head.logit": "seq_relationship",
}
LAYER_MODULES = {
    "qkv": "attentions.{0}.q_lin attentions.{0}.k_lin attentions.{0}.v_lin",
    "attention_out": "attentions.{0}.out_lin",
    "attention_norm": "layer_norm1.{0}",
    "expand": "ffns.{0}.lin1",
    "contract": "ffns.{0}.lin2",
    "output_norm": "layer_norm2.{0}",
}
LEFT_OUT = {
    "pretraining heads, which fine-tuning drops": ("pred_layer", "transformer_obj", "pred_obj_layer", "mrfr_dense"),
    "modules that a pair never passes through": (
        "cross_lang_embeddings", "cross_alignment", "encoder_attn", "layer_norm15", "latent_transforms",
        "original_transforms", "image_embeddings.image_distbution_embeddings", "pooled_layer2", "seq_relationship2",
        "refine_embeddings",
    ),
}  # fmt: skip
REFINE_IMAGE_NOTE = (
    "The checkpoint was saved with refine_image on. It is imported with that off, without the extra layers over the "
    "regions, as the authors' README does when it fine-tunes the checkpoint for retrieval."
)


class ReleasedCheckpoint:
    """A checkpoint that the authors' trainer wrote. `notes` are what a user should be told about its conversion."""

    def __init__(self, path: Path) -> None:
        self._path = path
        stored = _read(path)
        self._params = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in stored["params"].items()
        }
        self._weights = {str(name).removeprefix("module."): value for name, value in stored["model"].items()}
        self.notes = [REFINE_IMAGE_NOTE] if self._params.get("refine_image") else []
        if not self._params.get("gelu_activation", True):
            raise UserError(f"{path} was trained with gelu_activation off, and m3p's layers use GELU.")

    def config(self, extractor: ExtractorInfo | None) -> ModelConfig:
        """The model's config. The file names no detector, so with no `extractor` any dump of the right width fits."""
        width, layers, heads = map(self._count, ("emb_dim", "n_layers", "n_heads"))
        if width % heads:
            raise UserError(f"{self._path}: emb_dim={width} is not a multiple of n_heads={heads}.")
        features = self._tensor("image_embeddings.image_embeddings.weight").shape[-1]
        if extractor and extractor.feature_dim != features:
            raise UserError(f"{self._path} takes {features} features a region, but the regions are from {extractor}.")
        return ModelConfig(
            vocabulary=len(self._tensor("embeddings.weight")),
            positions=len(self._tensor("position_embeddings.weight")),
            layers=layers,
            width=width,
            heads=heads,
            feed_forward=len(self._tensor(f"ffns.{layers - 1}.lin1.weight")),
            norm_eps=1e-12,
            tied_words=True,
            regions_first=True,
            dropout=0.1,
            attention_dropout=0.1,
            temperature=0.05,
            languages=["en"],
            caption_language="en",
            max_caption_tokens=64,
            objectives=["mc_vlm"],
            extractor=extractor or unnamed_dump(features),
        )

    def convert(self, config: ModelConfig) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
        """The weights under m3p's names, and the checkpoint's keys that were left out, grouped by the reason."""
        with torch.device("meta"):
            shapes = {name: parameter.shape for name, parameter in M3P(config, [MATCH_HEAD]).named_parameters()}
        weights, rest = {}, set(self._weights)
        for name, shape in shapes.items():
            keys = _their_keys(name)
            for key in keys:
                if (found := self._tensor(key).shape) != (needed := (shape[0] // len(keys), *shape[1:])):
                    raise UserError(f"{self._path}: {key} has the shape {list(found)}, and should have {list(needed)}.")
            weights[name] = torch.cat([self._tensor(key) for key in keys]).float()
            if not weights[name].isfinite().all():
                raise UserError(f"{self._path}: {keys[0]} is not finite.")
            rest -= set(keys)

        left_out = {
            reason: sorted(key for key in rest if key.startswith(tuple(f"{module}." for module in modules)))
            for reason, modules in LEFT_OUT.items()
        }
        if unknown := sorted(rest.difference(*left_out.values())):
            raise UserError(f"{self._path} has {len(unknown)} tensors that m3p does not know, such as {unknown[0]}.")
        return weights, left_out

    def save_as_model(self, config: ModelConfig, tokenizer_name: str, out: Path) -> dict[str, list[str]]:
        """Write the model folder, and return the keys that `convert` left out."""
        weights, left_out = self.convert(config)
        tokenizer = Tokenizer.from_transformers(tokenizer_name)
        if tokenizer.size != config.vocabulary:
            raise UserError(
                f"{self._path} has {config.vocabulary:,} words, but {tokenizer_name} has {tokenizer.size:,}. "
                "Name the right one with --tokenizer."
            )
        with new_folder(out) as scratch:
            save_model(scratch, config, weights, tokenizer)
            (scratch / CARD).write_text(self.card(config), encoding="utf-8")
        return left_out

    def card(self, config: ModelConfig) -> str:
        """The model card, in Markdown."""
        origin = (
            f"Converted from {literal(self._path.name)}, a checkpoint in the format of the M3P authors' code "
            "(Ni et al., CVPR 2021). m3p did not train it, so its data, languages and terms are those of its source."
        )
        return model_card(
            config,
            ["multilingual"],
            {"Training": [" ".join([origin, *self.notes])], "Scores": ["None: `m3p evaluate` measures them."]},
        )

    def _count(self, name: str) -> int:
        if type(value := self._params.get(name)) is not int or value < 1:
            raise UserError(f"{self._path}: its params give no {name}.")
        return value

    def _tensor(self, key: str) -> Tensor:
        if not isinstance(value := self._weights.get(key), Tensor) or not value.dim():
            raise UserError(f"{self._path} lacks {key}, which would stay random.")
        return value.detach()


def _read(path: Path) -> dict[str, Any]:
    # The authors' trainer stores its validation scores as NumPy scalars.
    stand_ins = [(stand_in, name) for name, stand_in in NUMPY_STAND_INS.items()]
    try:
        with torch.serialization.safe_globals([*stand_ins]):
            stored = torch.load(path, "cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
    ) as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{path} asks to run {named[1]}, and only tensors, arrays and plain values are read."
            ) from None
        raise UserError(f"{path} is damaged, or was not written by torch.save.") from None
    if not isinstance(stored, dict) or not all(isinstance(stored.get(part), dict) for part in ("model", "params")):
        raise UserError(f"{path} is not the M3P authors' kind of checkpoint, a dict with `model` and `params`.")
    return stored


def _their_keys(name: str) -> list[str]:
    module, _, kind = name.rpartition(".")
    if layer := re.fullmatch(r"encoder\.layers\.(\d+)\.(\w+)", module):
        return [f"{theirs}.{kind}" for theirs in LAYER_MODULES[layer[2]].format(layer[1]).split()]
    return [f"{MODULES[module]}.{kind}"]
