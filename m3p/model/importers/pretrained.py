"""What every encoder family's importer does with a checkpoint of transformers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from m3p.inputs.tokenizer import Tokenizer
from m3p.model.importers.copying import copy_weights, layers_to_keep
from m3p.model.network import M3P
from m3p.utils.errors import UserError


class Pretrained(ABC):
    """A checkpoint to start a model from. A subclass maps one family's config and weights to m3p's."""

    def __init__(self, name: str, config: Any, layers: int | None) -> None:
        self.name, self.model_type, self.config = name, config.model_type, config.get_text_config()
        for key, needed in self.required_config().items():
            if getattr(self.config, key, needed) != needed:
                raise UserError(f"model.init={name} has {key}={getattr(self.config, key)}, and m3p needs {needed}.")
        self.layers = layers_to_keep(layers, self.config.num_hidden_layers, name)
        self.tokenizer = self.load_tokenizer()

    @abstractmethod
    def required_config(self) -> Mapping[str, Any]:
        """The values that m3p's encoder assumes, by their key in the checkpoint's config."""

    @abstractmethod
    def weights(self, model: M3P) -> dict[str, Tensor]:
        """The checkpoint's weights under m3p's names. Any that `model` has no place for are ignored."""

    def load_tokenizer(self) -> Tokenizer:
        return Tokenizer.from_transformers(self.name)

    def shape(self) -> dict[str, Any]:
        """The fields of ModelConfig that the checkpoint decides. A subclass adds its own."""
        return {
            "source_type": self.model_type,
            "vocabulary": self.config.vocab_size,
            "positions": self.config.max_position_embeddings,
            "layers": self.layers,
            "width": self.config.hidden_size,
            "heads": self.config.num_attention_heads,
            "feed_forward": self.config.intermediate_size,
        }

    @torch.no_grad()
    def copy_into(self, model: M3P) -> list[str]:
        """Returns the names of the weights that stay new."""
        return copy_weights(self.weights(model), model, self.name)


def renamed(source: nn.Module, names: Mapping[str, str], prefix: str = "") -> dict[str, Tensor]:
    """The weights of `source`'s submodules. `names` maps each of our names, after `prefix`, to theirs."""
    modules = {prefix + ours: source.get_submodule(theirs) for ours, theirs in names.items()}
    return {name: weight for ours, module in modules.items() for name, weight in module.named_parameters(ours)}


def joined_qkv(prefix: str, *parts: nn.Module) -> dict[str, Tensor]:
    """Separate query, key and value projections as one."""
    return {f"{prefix}qkv.{kind}": torch.cat([getattr(part, kind) for part in parts]) for kind in ("weight", "bias")}
