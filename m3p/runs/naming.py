"""The one way to name a model: its folder, a run, a checkpoint, or its name on the Hugging Face hub."""

import json
import logging
import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from m3p.inputs.tokenizer import Tokenizer
from m3p.model.card import read_card
from m3p.model.config import ModelConfig
from m3p.model.folder import CARD, CONFIG, FILES
from m3p.retrieval.training_photos import TRAINING_PHOTOS, find_training_photos
from m3p.runs.card import run_card
from m3p.runs.checkpoints import Checkpoint, Checkpoints
from m3p.runs.origin import ORIGIN, Origin
from m3p.runs.record import RECORD, RunRecord, find_checkpoint
from m3p.utils.errors import UserError, first_line
from m3p.utils.files import url_error
from m3p.utils.records import record_text

log = logging.getLogger(__name__)

ModelName: TypeAlias = str | PathLike[str]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class NamedModel:
    """Where an m3p model's files are."""

    folder: Path
    checkpoint: Checkpoint | None = None  # if it is still inside its run

    @property
    def _run_dir(self) -> Path:
        return self.folder.resolve().parent.parent

    def card(self) -> str | None:
        return run_card(self._run_dir, self.checkpoint) if self.checkpoint else read_card(self.folder / CARD)

    def origin(self) -> Origin | None:
        """None for an imported model, and for one that was exported before m3p kept this."""
        if self.checkpoint:
            return Origin.of_run(self._run_dir, self.checkpoint.step)
        return Origin.read(self.folder / ORIGIN) if (self.folder / ORIGIN).exists() else None

    def provenance(self) -> dict[str, bytes]:
        """The files that go beside its weights, by name: its card, its origin and its training photos."""
        card, origin, photos = self.card(), self.origin(), find_training_photos(self.folder)
        files = {
            CARD: card.encode() if card else None,
            ORIGIN: record_text(origin).encode() if origin else None,
            TRAINING_PHOTOS: photos.read_bytes() if photos else None,
        }
        return {name: content for name, content in files.items() if content}


def find_model(name: ModelName, step: int | None = None, revision: str | None = None) -> NamedModel:
    """A run stands for its checkpoint of `step`, else its best by validation recall, else its newest."""
    path = Path(name).expanduser()
    if _is_run(path):
        checkpoint = find_checkpoint(path, step)
        if step is None:
            _warn_if_unfinished(path, checkpoint)
        return NamedModel(checkpoint.folder, checkpoint)
    if not is_ours(name, revision):
        _refuse_other_things(name, locate(name, revision))
    refuse_step(name, step)
    folder = locate(name, revision, [*FILES, CARD, ORIGIN, TRAINING_PHOTOS])
    run_dir = folder.resolve().parent.parent
    among = Checkpoints(run_dir).all() if (run_dir / RECORD).exists() else []
    if own := next((each for each in among if each.folder.samefile(folder)), None):
        return NamedModel(folder, find_checkpoint(run_dir, own.step))
    return NamedModel(folder)


def refuse_step(name: ModelName, step: int | None) -> None:
    """For a name that is not a run's."""
    if step is not None:
        raise UserError(f"--step chooses among a run's checkpoints, but {name} is not a run.")


def is_ours(name: ModelName, revision: str | None = None) -> bool:
    """Whether it names a model or a run of m3p's, and not a checkpoint of transformers or nothing at all."""
    if _is_run(Path(name).expanduser()):
        return True
    try:
        return _config(locate(name, revision)).get("format") == ModelConfig.format
    except UserError:
        return False


def is_from_transformers(name: ModelName) -> bool:
    """Whether it names a checkpoint of transformers."""
    return "model_type" in _config(locate(name))


def tokenizer_of(name: str) -> Tokenizer:
    """Of an m3p model or of a checkpoint of transformers."""
    return Tokenizer.load(find_model(name).folder) if is_ours(name) else Tokenizer.from_transformers(name)


def locate(name: ModelName, revision: str | None = None, files: list[str] | None = None) -> Path:
    """A local folder as it is, or the one that a hub model's `files` are downloaded to: by default, its config."""
    if (path := Path(name).expanduser()).exists():
        return path
    if not (isinstance(name, str) and _HUB_NAME.fullmatch(name)) or path.parent.is_dir():
        raise UserError(f"{url_error(path) or f'There is no model at {name}'}.")

    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        if files is None:
            return Path(hf_hub_download(name, CONFIG, revision=revision)).parent
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is not a folder, and cannot be downloaded from the hub: {first_line(error)}") from None


def _is_run(path: Path) -> bool:
    return (path / RECORD).exists() or Checkpoints(path).folder.is_dir()


def _refuse_other_things(name: ModelName, folder: Path) -> None:
    """A damaged config passes, since loading it gives the better message."""
    if "model_type" in _config(folder):
        raise UserError(f"{name} is a model of transformers, not of m3p. m3p finetune init={name} starts from it.")
    if (folder / CONFIG).exists():
        return
    if runs := sorted(folder.glob(f"*/{RECORD}")):
        raise UserError(f"{name} holds several runs. Name one, such as {runs[0].parent}.")
    if is_ours(folder.parent):
        raise UserError(f"{name} is only a part of a model or run. Name {folder.parent}.")
    raise UserError(f"There is no model at {name}: {CONFIG} is missing, and it has no checkpoint.")


def _config(folder: Path) -> dict[str, object]:
    """Empty if it is missing or damaged, which loading the model then reports."""
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def _warn_if_unfinished(run_dir: Path, chosen: Checkpoint) -> None:
    newest, last = Checkpoints(run_dir).all()[-1], RunRecord.read(run_dir / RECORD).settings["trainer"]["max_steps"]
    if newest.step < last:
        log.warning("%s is at step %d of %d. This is its model of step %d.", run_dir, newest.step, last, chosen.step)
