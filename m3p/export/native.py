"""A model as a folder of its own, in m3p's format."""

import shutil
from pathlib import Path

from m3p.model.config import ModelConfig
from m3p.model.folder import CONFIG, FILES
from m3p.runs.naming import ModelName, NamedModel, find_model
from m3p.utils.files import new_folder
from m3p.utils.records import read_record


def export_model(name: ModelName, out: Path, step: int | None = None) -> NamedModel:
    """Copy a model, with its card and records, to the new folder `out`. Returns the model that was copied."""
    model = find_model(name, step)
    read_record(ModelConfig, model.folder / CONFIG)  # to refuse what is no model
    with new_folder(out) as scratch:
        for file in FILES:
            shutil.copyfile(model.folder / file, scratch / file)
        for file, content in model.provenance().items():
            (scratch / file).write_bytes(content)
    return model
