"""The run folder: its lock, and whether a command may resume it."""

import logging
import os
import platform
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from m3p.config.identity import is_fixed
from m3p.config.settings import Settings
from m3p.model.folder import CONFIG, WEIGHTS
from m3p.runs.checkpoints import Checkpoint, Checkpoints, checksum
from m3p.runs.record import INIT_CARD, METRICS, RECORD, TENSORBOARD, RunRecord, Start
from m3p.training.resume import class_defaults, differences, reconcile, with_defaults
from m3p.utils.errors import UserError
from m3p.utils.files import has_content, locked, remove_partials, write_text

log = logging.getLogger(__name__)


class Run:
    """A run folder, and the settings to start or resume it with. Making one changes nothing on disk."""

    def __init__(self, settings: Settings) -> None:
        settings = with_defaults(settings, own_defaults := class_defaults(settings))
        self.folder, self.settings = settings.run_dir, settings
        self.checkpoints, self._path = Checkpoints(self.folder), self.folder / RECORD
        self._record = RunRecord.read(self._path) if self._path.exists() else None
        if self._record is None:
            self._refuse_other_files()
        # A run that failed before it did any work binds the next start to nothing.
        metrics = self.folder / METRICS
        has_work = self.checkpoints.all() or (metrics.exists() and metrics.stat().st_size)
        self._earlier = self._record if has_work else None

        self._changes: dict[str, str] = {}
        self._init = _folder_digest(settings.model.init)
        if self._earlier:
            self.settings, self._changes = reconcile(self._earlier.settings, settings, own_defaults)
            self._refuse([change for key, change in self._changes.items() if is_fixed(key)])
            if self._earlier.init and self._init and self._init != self._earlier.init:
                self._refuse([f"model.init: {settings.model.init} is no longer the model that the run started from"])

    @property
    def parts(self) -> list[str] | None:
        """The parts of the data set that the run may use, or None for a new run, which may use all."""
        return (self._earlier.parts or list(self._earlier.data)) if self._earlier else None

    def new_weights(self) -> list[str] | None:
        """Of a run that is being resumed, if it recorded them."""
        names = self._earlier.new_weights if self._earlier else None
        if names is None and self.settings.optim.new_lr_scale != 1:
            raise UserError(f"{self.folder} did not record which weights were new, so optim.new_lr_scale cannot apply.")
        return names

    def check_data(self, fingerprint: dict[str, str]) -> None:
        if self._earlier:
            self._refuse([f"the data's {change}" for change in differences(self._earlier.data, fingerprint).values()])

    def recorded_per_device(self, device: str) -> int | None:
        """What `batch.per_device=auto` must be for a resume to draw the same dropout masks, on the same device."""
        if not self._earlier or (start := self._earlier.starts[-1]).device != device:
            return None
        chosen = self._earlier.settings["batch"]["per_device"]
        if start.per_device is None:  # from before `auto`, when the default was a number
            return chosen
        return start.per_device if chosen == "auto" else None

    def lock(self) -> AbstractContextManager[None]:
        return locked(self.folder / ".lock", f"Another live job is using {self.folder}. Stop it, or change run_dir.")

    def resume_point(self) -> Checkpoint | None:
        """Call it with the lock held."""
        if (RunRecord.read(self._path) if self._path.exists() else None) != self._record:
            raise UserError(f"Another job has used {self.folder} while this one was starting. Submit it again.")
        return self.checkpoints.newest_valid()

    def begin(self, start: Start, parts: list[str], init_card: str | None, **facts: Any) -> None:
        """Records this start and the other `facts` of `RunRecord`, and clears what an earlier one left undone."""
        for change in self._changes.values():
            log.info("Changed since the last start: %s.", change)
        remove_partials(self.folder)
        self.checkpoints.clear_after(start.from_step)
        # Kept for the exported card, as the starting model may be gone by then.
        if init_card:
            write_text(self.folder / INIT_CARD, init_card)
        RunRecord(
            settings=self.settings.to_dict(),
            parts=self.parts or parts,
            init=self._earlier.init if self._earlier and start.from_step else self._init,
            starts=[*(self._record.starts if self._record else []), start],
            **facts,
        ).write(self._path)

    def new_start(self, step: int, ranks: int, device: str, precision: str, per_device: int) -> Start:
        packages = {package.name: package.version for package in distributions()}
        return Start(
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            from_step=step,
            ranks=ranks,
            device=device,
            precision=precision,
            per_device=per_device,
            slurm_job=os.environ.get("SLURM_JOB_ID"),
            changed=list(self._changes.values()),
            packages={"python": platform.python_version(), **dict(sorted(packages.items()))},
        )

    def _refuse_other_files(self) -> None:
        for path in (*(self.folder / name for name in (METRICS, TENSORBOARD, WEIGHTS)), self.checkpoints.folder):
            if has_content(path):
                raise UserError(f"{path} is not from an m3p run, as there is no {RECORD}. Choose another run_dir.")

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            lines = "".join(f"\n  {change}" for change in changes)
            raise UserError(
                f"{self.folder} holds a different run. Undo these changes, or choose another run_dir:{lines}"
            )


def _folder_digest(init: str | None) -> str | None:
    """Of a model's config and weights. None for a hub name, or for a folder that is gone, which a resume can spare."""
    if init is None or not Path(init, CONFIG).is_file():
        return None
    weights = sorted(Path(init).glob("model*.safetensors")) or sorted(Path(init).glob("pytorch_model*.bin"))
    return "-".join(checksum(path)[:16] for path in [Path(init, CONFIG), *weights]) if weights else None
