"""A model's text encoder as a checkpoint of transformers, which needs neither m3p nor remote code."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tokenizers import Regex, normalizers
from tokenizers.processors import TemplateProcessing

from m3p.export.card import foreign_card
from m3p.export.families import Converted, convert
from m3p.inputs.tokenizer import Tokenizer
from m3p.model.config import ModelConfig
from m3p.model.folder import CARD, WEIGHTS, load_model, save_tensors
from m3p.runs.naming import ModelName, NamedModel, find_model
from m3p.utils.files import new_folder


def export_transformers(name: ModelName, out: Path, step: int | None = None) -> NamedModel:
    """Write it, with its MLM head if it has one, to the new folder `out`. Returns the model that it is of."""
    found = find_model(name, step)
    model, tokenizer = load_model(found.folder)
    converted = convert(model, tokenizer, with_word_head=True)
    usage = f"Load it with `transformers.{converted.config.architectures[0]}.from_pretrained`."
    card = foreign_card("transformers", usage, model, converted.heads, converted.notes, found.card())
    with new_folder(out) as scratch:
        write_checkpoint(scratch, converted, model.config, tokenizer)
        (scratch / CARD).write_text(card, encoding="utf-8")
    return found


def write_checkpoint(folder: Path, converted: Converted, config: ModelConfig, tokenizer: Tokenizer) -> None:
    """The config, weights and tokenizer. It changes `tokenizer`, to do all that m3p does to a text."""
    converted.config.save_pretrained(folder)
    # Copies, since safetensors refuses tensors that share memory, as a layer's queries, keys and values do.
    weights = {name: each.detach().clone() for name, each in converted.weights.items()}
    save_tensors(weights, folder / WEIGHTS, {"format": "pt"})

    backend, padded = tokenizer.backend, config.pad_token is not None
    tidying = normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()
    backend.normalizer = normalizers.Sequence([*tidying, *([] if backend.normalizer is None else [backend.normalizer])])
    if padded:
        # Even the longest text ends in a pad token, whose state sums it up.
        end, pad = tokenizer.special.sep_token, tokenizer.special.pad_token
        backend.post_processor = TemplateProcessing(
            ["$A", end, pad], ["$A", end, "$B", end, pad], [(end, tokenizer.end), (pad, tokenizer.pad)]
        )
    backend_file, config_file = (folder / name for name in Tokenizer.FILES)
    backend_file.write_text(_without_space_tokens(backend.to_str()), encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **asdict(tokenizer.special),
        "model_max_length": config.positions,
        # SigLIP attends to its pad tokens.
        "model_input_names": ["input_ids"] if padded else ["input_ids", "attention_mask"],
    }
    write_json(config_file, settings)


def _without_space_tokens(serialised: str) -> str:
    """ModernBERT and SigLIP 2 have added tokens for runs of white space, which would be matched before tidying."""
    content = json.loads(serialised)
    spaces = {token["content"]: token["id"] for token in content["added_tokens"] if token["content"].isspace()}
    if not spaces or not isinstance(content["model"]["vocab"], dict):
        return serialised
    content["added_tokens"] = [token for token in content["added_tokens"] if token["content"] not in spaces]
    content["model"]["vocab"] |= spaces  # so that the ids after theirs stay as they are
    return json.dumps(content, ensure_ascii=False)


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
