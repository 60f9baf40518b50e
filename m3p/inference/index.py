"""A folder of photos, read once and then searched by text."""

import hashlib
import logging
import os
from collections import Counter
from functools import cache
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

import torch

from m3p.inference.nearest import Nearest
from m3p.inference.retriever import PHOTOS_AT_ONCE, Candidates, Hit, Retriever
from m3p.inference.store import Entry, PhotoStore, Stamp, Stamps
from m3p.ingest.photos import list_photos, valid_batches
from m3p.model.folder import FILES
from m3p.runs.naming import find_model
from m3p.utils.errors import UserError
from m3p.utils.files import has_content, locked, sha256
from m3p.utils.records import Stored

log = logging.getLogger(__name__)

RECORD, PHOTOS = "index.json", "photos.sqlite"


class IndexRecord(Stored):
    """`index.json`: the model and the photos that an index belongs to."""

    format: str = "m3p-index"
    version: int = 1
    model: Path
    model_sha256: str
    images: Path
    complete: bool


class Changes(NamedTuple):
    """How many photos an update read, kept as they were, forgot, and could not read."""

    read: int
    unchanged: int
    removed: int
    broken: int


class Index:
    """A folder of photos that can be searched by text, as `m3p index` wrote it."""

    def __init__(self, folder: str | PathLike[str], model: str | PathLike[str] | None = None) -> None:
        """Open an index. `model` says where its model is now, if that has moved."""
        record = IndexRecord.read(Path(folder, RECORD))
        if model is None and not record.model.exists():
            raise UserError(f"{folder} was made with {record.model}, which is gone. Say where it is with --model.")
        self.model = Retriever.of(source := find_model(model or record.model))
        if _fingerprint(source.folder) != record.model_sha256:
            raise UserError(
                f"{source.folder} is not the model that {folder} was made with. Give that one with --model."
            )

        self._images, self._store = record.images, PhotoStore(Path(folder, PHOTOS))
        self._names, values = self._store.embeddings()
        if not record.complete:
            log.warning("%s has only %d photos so far. Run m3p index again to finish it.", folder, len(self))
        embeddings = torch.from_numpy(values.reshape(-1, self.model.config.width))
        nearest = Nearest(embeddings) if self.model.embeds else None
        self._candidates = Candidates(len(self), nearest, lambda number: self._store.regions(self._names[number]))

    @classmethod
    def build(cls, model: str | PathLike[str], images: str | PathLike[str], out: str | PathLike[str]) -> Self:
        """Make an index, or bring it up to date, and open it."""
        update_index(model, Path(images), Path(out))
        return cls(out)

    def __len__(self) -> int:
        return len(self._names)

    def search(self, query: str, top_k: int = 10) -> list[Hit]:
        """The photos that best match a query, best first."""
        found = self.model.rank(query, self._candidates, top_k)
        hits = [Hit(number, self._images / self._names[number], score) for number, score in found]
        if gone := [hit.file for hit in hits if hit.file and not hit.file.exists()]:
            log.warning("Some of these photos are gone, such as %s. Run m3p index again.", gone[0])
        return hits


def update_index(model: str | PathLike[str], images: Path, out: Path) -> Changes:
    """Read the photos that are new or changed, and forget those that were deleted."""
    if has_content(out) and not (out / RECORD).exists():
        raise UserError(f"{out} already holds other files. Choose a new or empty folder for --out.")
    present = {name: _stamp(images / name) for name in list_photos(images, or_shards=False)}
    retriever = Retriever.of(source := find_model(model))
    detector = retriever.detector
    record = IndexRecord(
        model=source.folder.resolve(), model_sha256=_fingerprint(source.folder), images=images.resolve(), complete=False
    )

    with locked(out / ".lock", f"Another process is indexing into {out}."):
        if not (out / RECORD).exists():
            record.write(out / RECORD)
        before, store = IndexRecord.read(out / RECORD), PhotoStore(out / PHOTOS)
        store.create()
        _check_same(before, record, known := store.stamps(), present, out)
        record.write(out / RECORD)
        present |= _offline(images, {name: stamp for name, stamp in known.items() if present.get(name) != stamp})
        store.remove(name for name, stamp in known.items() if present.get(name) != stamp)
        todo, read = [name for name, stamp in present.items() if known.get(name) != stamp], 0
        for batch in valid_batches(images, todo, PHOTOS_AT_ONCE, "index", detector.prepare):
            regions = detector.detect(list(batch.values()))
            embeddings = retriever.encode_regions(regions) if retriever.embeds else [None] * len(batch)
            store.add(
                Entry(name, present[name], embedding, its if retriever.matches else None)
                for name, embedding, its in zip(batch, embeddings, regions, strict=True)
            )
            read += len(batch)
        if len(todo) - read == len(present):
            raise UserError(f"None of the photos in {images} can be read.")
        record.model_copy(update={"complete": True}).write(out / RECORD)
    return Changes(read, len(present) - len(todo), len(known.keys() - present.keys()), len(todo) - read)


def _check_same(before: IndexRecord, now: IndexRecord, known: Stamps, present: Stamps, out: Path) -> None:
    """Refuse another model or another folder of photos. The same ones may have moved."""
    if before.model_sha256 != now.model_sha256:
        raise UserError(f"{out} was made with another model, from {before.model}. Choose another --out.")
    if before.images.exists():
        same = before.images.samefile(now.images)
    else:  # it has moved, or its disk is not mounted
        found = sum(name in present and present[name].size == each.size for name, each in known.items())
        same = 2 * found >= len(known)
    if not same:
        raise UserError(f"{out} is an index of {before.images}, not of {now.images}. Choose another --out.")


def _offline(images: Path, missing: Stamps) -> Stamps:
    """The photos of `missing` that cannot be reached just now, which is no sign that they were deleted."""

    @cache
    def unreachable(path: Path) -> bool:
        if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it does not raise inside an unreadable folder
            # A disk that is not mounted leaves an empty folder at its mount point.
            return not os.access(path, os.R_OK | os.X_OK) or (path.is_symlink() and not has_content(path))
        return os.path.islink(path) and not os.access(path, os.F_OK)  # noqa: PTH114

    behind = {
        name: place
        for name in missing
        for place in (Path(name), *Path(name).parents[:-1])
        if unreachable(images / place)
    }
    for place, count in Counter(behind.values()).items():
        log.warning("Kept %d photos of %s, which is offline. Remove it to forget them.", count, images / place)
    return {name: missing[name] for name in behind}


def _stamp(path: Path) -> Stamp:
    status = path.stat() if path.exists() else path.lstat()  # a link to nowhere is reported when it is opened
    return Stamp(status.st_size, status.st_mtime_ns)


def _fingerprint(model: Path) -> str:
    return hashlib.sha256("".join(sha256(model / name) for name in FILES).encode()).hexdigest()
