"""Starting from a model of m3p's own."""

from pathlib import Path
from typing import Any

import torch

from m3p.model.config import SHAPE
from m3p.model.folder import StoredModel
from m3p.model.importers.copying import copy_weights, layers_to_keep
from m3p.model.network import M3P

LANGUAGES = "embeddings.text.languages.weight"


class ExportedModel:
    """An m3p model to start another from."""

    def __init__(self, folder: Path, layers: int | None) -> None:
        self.name, stored = str(folder), StoredModel(folder)
        self.config, self.tokenizer, self.weights = stored.config, stored.tokenizer, stored.weights
        with torch.device("meta"):
            stored.restore(M3P(self.config))  # only to refuse a file that lacks weights
        self.layers = layers_to_keep(layers, self.config.layers, self.name)

    def shape(self) -> dict[str, Any]:
        """The fields of ModelConfig that this model decides."""
        return {name: getattr(self.config, name) for name in SHAPE} | {"layers": self.layers}

    def copy_into(self, model: M3P) -> list[str]:
        """`model` may have more languages, after those that this one has."""
        if self.config.extractor and model.config.extractor:
            self.config.check_regions(model.config.extractor, self.name, "the data")
        weights = dict(self.weights)
        if LANGUAGES in weights:
            added = model.get_parameter(LANGUAGES)[len(self.config.languages) :]
            weights[LANGUAGES] = torch.cat([weights[LANGUAGES], added])
        return copy_weights(weights, model, self.name)
