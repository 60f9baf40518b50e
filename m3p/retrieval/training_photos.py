"""Which photos a model and its ancestors trained on, so that evaluation can refuse to score those.

The record is a file beside the weights, with sorted 64-bit identities: 16 bytes for a photo, or 8 for a dump's image.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from tqdm import tqdm

from m3p.data.storage.captions import Caption
from m3p.data.storage.regions import RegionStore
from m3p.retrieval.results import Overlap
from m3p.utils.errors import UserError, first_line
from m3p.utils.files import atomic, has_content
from m3p.utils.records import NewerFormatError

TRAINING_PHOTOS = "training-photos.safetensors"
FORMAT, VERSION = "m3p-training-photos", 1
_ARRAYS = ("photos", "regions_of_photos", "regions_alone")


def _none() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class TrainingPhotos:
    """The identities of the images that a model has trained on, in sorted int64 arrays."""

    complete: bool  # false if it or an ancestor also trained on images that nothing recorded
    photos: np.ndarray = field(default_factory=_none)  # hashes of the photos' bytes
    regions_of_photos: np.ndarray = field(default_factory=_none)  # hashes of those photos' regions
    regions_alone: np.ndarray = field(default_factory=_none)  # hashes of regions whose photo's bytes are unknown

    @classmethod
    def of_model(cls, folder: Path) -> Self:
        """The record of a model or checkpoint. With no file, as for an imported model, it is empty and incomplete."""
        if (path := find_training_photos(folder)) is None:
            return cls(complete=False)
        try:
            with safe_open(path, "np") as file:
                header = json.loads((file.metadata() or {})[FORMAT])
                if header["version"] > VERSION:
                    raise NewerFormatError(
                        f"{path} has {FORMAT} version {header['version']}, and this m3p reads up to {VERSION}. "
                        "Upgrade m3p."
                    )
                return cls(header["complete"], *(file.get_tensor(name) for name in _ARRAYS))
        except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise UserError(f"{path} is damaged: {first_line(error)}.") from None

    @classmethod
    def union(cls, records: Sequence[Self]) -> Self:
        """All the images of several records. It is complete if each of them is."""
        arrays = (np.unique(np.concatenate([_none(), *(getattr(each, name) for each in records)])) for name in _ARRAYS)
        return cls(all(each.complete for each in records), *arrays)

    def write(self, folder: Path) -> None:
        """Store it in a run's or a model's folder."""
        header = json.dumps({"version": VERSION, "complete": self.complete})
        with atomic(folder / TRAINING_PHOTOS) as scratch:
            scratch.write_bytes(save({name: getattr(self, name) for name in _ARRAYS}, {FORMAT: header}))

    def overlap(self, regions: RegionStore, images: Collection[int]) -> tuple[Overlap, list[int]]:
        """How far the model has trained on these images, and the numbers of those that it has.

        Two photos are compared by their bytes where both are known, and otherwise by their stored regions.
        """
        seen, by_regions = [], len(self.regions_alone) > 0
        for numbers, (photos, stored) in regions.identities_of(images):
            found = _among(stored, self.regions_alone)
            if photos is None:
                found |= _among(stored, self.regions_of_photos)
                by_regions |= len(self.photos) > 0
            else:
                found |= _among(photos, self.photos)
            seen += numbers[found].tolist()
        return Overlap.of(len(seen), len(images), self.complete, by_regions), seen


def find_training_photos(folder: Path) -> Path | None:
    """The record's file for a model, a run, or a checkpoint inside its run. None if there is none."""
    checkpoints = folder.resolve().parent
    places = [folder, checkpoints.parent] if checkpoints.name == "checkpoints" else [folder]
    return next((place / TRAINING_PHOTOS for place in places if (place / TRAINING_PHOTOS).exists()), None)


def record_training_photos(
    run_dir: Path, sources: Iterable[tuple[RegionStore, Iterable[Caption]]], init: Path | None
) -> None:
    """Record what a run trains on. The main rank calls it at each start, before any checkpoint is saved.

    `sources` lists the captions that the run trains on, each lot with its regions. `init` is the
    m3p model that the run starts from, if any; it is not read once the run has a checkpoint.
    """
    if not has_content(run_dir / "checkpoints"):
        records = [TrainingPhotos.of_model(init)] if init else []
    elif (run_dir / TRAINING_PHOTOS).exists():
        return
    else:  # the run began before records were kept, so what it started from is unknown
        records = [TrainingPhotos(complete=False)]
    used: dict[RegionStore, np.ndarray] = {}
    for regions, captions in sources:
        images = (image for image, _ in tqdm(captions, "list training photos", delay=2, leave=False))
        used.setdefault(regions, np.zeros(len(regions), bool))[np.fromiter(images, np.int64)] = True
    for regions, marks in used.items():
        for _, (photos, stored) in regions.identities_of(np.flatnonzero(marks).tolist()):
            if photos is None:
                records.append(TrainingPhotos(complete=True, regions_alone=stored))
            else:
                records.append(TrainingPhotos(complete=True, photos=photos, regions_of_photos=stored))
    TrainingPhotos.union(records).write(run_dir)


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Whether each value is in a sorted array. `np.isin` would sort that again for every shard."""
    return ordered.searchsorted(values, "right") > ordered.searchsorted(values, "left")
