"""A model's caption embeddings as a model of sentence-transformers. Writing one does not need that library."""

from pathlib import Path
from typing import Any

from m3p.export.card import foreign_card
from m3p.export.checkpoint import write_checkpoint, write_json
from m3p.export.families import convert
from m3p.model.folder import CARD, WEIGHTS, load_model, save_tensors
from m3p.model.network import EMBEDDING_HEAD, M3P
from m3p.runs.naming import ModelName, NamedModel, find_model
from m3p.utils.errors import UserError
from m3p.utils.files import new_folder

USAGE = "`sentence_transformers.SentenceTransformer` loads it, and its `encode` gives m3p's caption embeddings."
# Its own head pools a SigLIP text tower. `retrieval` is the task that loads the class that the config names.
SIGLIP_MODULE = {
    "transformer_task": "retrieval",
    "modality_config": {"text": {"method": "forward", "method_output_name": "pooler_output"}},
    "module_output_name": "sentence_embedding",
    "processing_kwargs": {"text": {"padding": "max_length"}},
}


def export_sentence_transformers(name: ModelName, out: Path, step: int | None = None) -> NamedModel:
    """Write it to the new folder `out`. Returns the model that it is of."""
    found = find_model(name, step)
    model, tokenizer = load_model(found.folder)
    if EMBEDDING_HEAD not in model.head_names:
        raise UserError(
            f"{name} has no caption embeddings for sentence-transformers to give, as no contrastive loss trained it. "
            "m3p finetune adds them, and --format transformers needs none."
        )
    converted = convert(model, tokenizer, with_word_head=False)
    pools_itself = EMBEDDING_HEAD in converted.heads
    notes = ["It needs sentence-transformers 6.3 or later."] if pools_itself else []
    card = foreign_card("sentence-transformers", USAGE, model, {EMBEDDING_HEAD}, notes, found.card())
    with new_folder(out) as scratch:
        write_checkpoint(scratch, converted, model.config, tokenizer)
        options: dict[str, Any] = SIGLIP_MODULE if pools_itself else {}
        write_json(scratch / "sentence_bert_config.json", {"max_seq_length": model.config.positions, **options})
        kinds = ["Transformer", *([] if pools_itself else _write_pooling(scratch, model)), "Normalize"]
        modules = [
            {"idx": n, "name": str(n), "path": f"{n}_{kind}" * bool(n), "type": f"sentence_transformers.models.{kind}"}
            for n, kind in enumerate(kinds)
        ]
        write_json(scratch / "modules.json", modules)
        (scratch / CARD).write_text(card, encoding="utf-8")
    return found


def _write_pooling(folder: Path, model: M3P) -> list[str]:
    """The mean of the states, and then the head's linear map. Returns the two modules' kinds."""
    width, projection = model.config.width, model.embedding_head.get_submodule("captions")
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True})
    dense = {"in_features": width, "out_features": width, "activation_function": "torch.nn.modules.linear.Identity"}
    write_json(folder / "2_Dense/config.json", dense)
    save_tensors(dict(projection.named_parameters("linear")), folder / "2_Dense" / WEIGHTS)
    return ["Pooling", "Dense"]
