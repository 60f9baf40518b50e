"""A model on disk: weights, config and tokenizer. Every checkpoint is such a folder too."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from m3p.inputs.tokenizer import Tokenizer
from m3p.model.config import ModelConfig
from m3p.model.network import M3P, heads_among
from m3p.utils.errors import UserError, first_line
from m3p.utils.records import read_record, write_record

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
FILES = (CONFIG, WEIGHTS, *Tokenizer.FILES)


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        save_file(dict(tensors), path, metadata)
    except SafetensorError as error:
        raise OSError(None, first_line(error), str(path)) from None
    # safetensors makes its files private, whatever the umask; colleagues should be able to read a shared run.
    path.chmod(path.parent.stat().st_mode & 0o666)


def save_model(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor], tokenizer: Tokenizer) -> None:
    save_tensors(weights, folder / WEIGHTS)
    tokenizer.save(folder)
    write_record(config, folder / CONFIG)


def stored_heads(folder: Path) -> set[str]:
    """The names of a stored model's heads, without loading its weights."""
    with safe_open(folder / WEIGHTS, "pt") as weights:
        return heads_among(weights.keys())


class StoredModel:
    """A model folder's content, before any network is built from it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, read_record(ModelConfig, folder / CONFIG)
        try:
            self.weights = load_file(folder / WEIGHTS)
        except (SafetensorError, FileNotFoundError) as error:
            raise UserError(f"{folder / WEIGHTS} is missing or damaged: {first_line(error)}") from None
        self.tokenizer = Tokenizer.load(folder)

    @torch.no_grad()
    def restore(self, model: M3P) -> M3P:
        """Gives `model` the stored heads that it lacks, and then exactly the stored weights."""
        model.add_heads_of(self.weights)
        # By parameter and not by state dict, which would want a tied weight twice.
        parameters = dict(model.named_parameters())
        expected, found = ({(name, each.shape) for name, each in side.items()} for side in (parameters, self.weights))
        if expected != found:
            raise UserError(f"{self.folder / WEIGHTS} does not fit {CONFIG}, starting at {min(expected ^ found)[0]}.")
        for name, parameter in parameters.items():
            parameter.copy_(self.weights[name])
        return model


def load_model(folder: Path) -> tuple[M3P, Tokenizer]:
    """From an exported model or a checkpoint."""
    stored = StoredModel(folder)
    return stored.restore(M3P(stored.config)), stored.tokenizer
