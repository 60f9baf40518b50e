"""Photos to region shards, a shard at a time, so that the work can be resumed and shared out."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from m3p.data.storage.lines import chunks
from m3p.data.storage.regions import MANIFEST, NamedSample, RegionsManifest, ShardContents, to_sample, write_regions
from m3p.data.storage.shards import check_shard_files
from m3p.ingest.changed_photos import changed_photos, files_stamp
from m3p.ingest.decoding import load_batches
from m3p.ingest.detector import Detector
from m3p.ingest.photos import is_shard, list_photos, photo_files
from m3p.ingest.plan import PLAN, Plan
from m3p.inputs.extractor import ExtractorInfo
from m3p.utils.errors import UserError
from m3p.utils.files import has_content, locked, remove_partials
from m3p.utils.hardware import tune_cpu
from m3p.utils.records import NewerFormatError

log = logging.getLogger(__name__)

Shards = Mapping[str, list[str]]  # the source files of each shard, by its name


@dataclass(frozen=True)
class Extraction:
    """One process's part of turning the folder `images` into regions in `out`."""

    images: Path
    out: Path
    batch_size: int = 16
    shard_size: int = 512
    part: int = 0
    parts: int = 1
    max_broken: float = 0.01

    def run(self, detector: Detector) -> RegionsManifest | None:
        """Write this part's missing or damaged shards. Return the manifest, or None if other parts have work left."""
        tune_cpu()
        files = list_photos(self.images)
        listing = f"{len(files)} ({hashlib.sha256(chr(0).join(files).encode()).hexdigest()[:16]})"
        # A tar or Parquet file becomes one shard, so that nothing has to read them all just to count their photos.
        packed = is_shard(files[0])
        size = 1 if packed else self.shard_size
        self._agree_on(
            Plan(extractor=detector.info, photos=listing, shard_size=size, folder=str(self.images.resolve()))
        )

        shards = {f"regions-{number:06d}": list(part) for number, part in enumerate(chunks(files, size))}
        mine = {name: shards[name] for name in list(shards)[self.part :: self.parts]}
        for name, error in self._invalid(mine, detector).items():
            log.warning("%s It is extracted again.", error)
            self._contents(name).unlink(missing_ok=True)
        todo = {name: place for place, name in enumerate(mine, 1) if not self._contents(name).exists()}
        total, left = (sum(len(shards[name]) for name in names) for names in (mine, todo))
        extent: dict[str, Any] = {} if packed else {"total": total, "initial": total - left}
        with tqdm(desc="extract", unit="photo", mininterval=1, **extent) as progress:
            for name, place in todo.items():
                progress.set_postfix_str(f"shard {place} of {len(mine)}", refresh=False)
                self._write(name, shards[name], detector, progress)

        if not all(self._contents(name).exists() for name in shards):
            return None
        if errors := self._invalid({name: its for name, its in shards.items() if name not in mine}, detector):
            name, error = min(errors.items())
            raise UserError(f"{error} Run --part {list(shards).index(name) % self.parts} again.")
        return self._finish([ShardContents.read(self._contents(name)) for name in shards], detector.info)

    def _contents(self, name: str) -> Path:
        return self.out / f"{name}.json"

    def _agree_on(self, plan: Plan) -> None:
        path = self.out / PLAN
        if not has_content(self.out):
            plan.write(path)
        if not path.exists():
            raise UserError(f"{self.out} already holds other files. Choose a new or empty folder for --out.")
        stored = Plan.read(path)
        for key, value in plan:
            if key != "folder" and getattr(stored, key) != value:
                raise UserError(
                    f"{self.out} was started with {key} {getattr(stored, key)}, not {value}. Choose another --out."
                )

    def _invalid(self, shards: Shards, detector: Detector) -> dict[str, str]:
        """The error of each finished shard that is damaged or out of date.

        Once there is a manifest, data sets and runs may depend on the regions, so a changed photo is refused instead.
        """
        errors = {}
        finished = [name for name in shards if self._contents(name).exists()]
        for name in tqdm(finished, "check", unit="shard", delay=2, leave=False):
            try:
                contents = ShardContents.read(self._contents(name))
                check_shard_files(self.out, [contents.shard])
            except NewerFormatError:
                raise
            except UserError as error:
                errors[name] = str(error)
                continue
            if changed := changed_photos(self.images, shards[name], self.out, contents, detector):
                more = f", and {len(changed) - 1:,} more of its photos," * (len(changed) > 1)
                errors[name] = f"{self.images / changed[0]}{more} changed after {name} was written."
                if (self.out / MANIFEST).exists():
                    raise UserError(f"{errors[name]} {self.out} has the old features, so choose another --out.")
        return errors

    def _write(self, name: str, files: list[str], detector: Detector, progress: tqdm) -> None:
        broken: dict[str, str] = {}
        hashes: list[int] = []

        def samples() -> Iterator[NamedSample]:
            for valid, errors in load_batches(photo_files(self.images, files), detector.prepare, self.batch_size):
                broken.update(errors)
                found = detector.detect([photo.value for _, photo in valid])
                for (image, photo), regions in zip(valid, found, strict=True):
                    hashes.append(photo.file_hash)
                    yield image, to_sample(image, photo.size, regions)
                progress.update(len(valid) + len(errors))

        lock = self.out / f".{name}.lock"
        with locked(lock, f"Another process is writing {name} in {self.out}. Give each process its own --part."):
            if not self._contents(name).exists():  # another process may have finished it meanwhile
                remove_partials(self.out, name)
                write_regions(self.out, name, samples(), broken, hashes, files_stamp(self.images, files))
            lock.unlink(missing_ok=True)

    def _finish(self, contents: list[ShardContents], extractor: ExtractorInfo) -> RegionsManifest:
        images = sum(len(shard.names) for shard in contents)
        broken = {photo: error for shard in contents for photo, error in shard.broken.items()}
        for photo, error in broken.items():
            log.warning("Left out %s: %s", self.images / photo, error)
        if not images and not broken:
            raise UserError(f"The shards in {self.images} hold no photos.")
        if not images or len(broken) > self.max_broken * (images + len(broken)):
            raise UserError(
                f"{len(broken)} of {images + len(broken)} photos are broken, which is past --max-broken "
                f"{self.max_broken}. Raise it to go on without them, or mend them and run this again."
            )
        self._refuse_shared_names(contents)
        manifest = RegionsManifest(extractor=extractor, images=images, shards=[shard.shard for shard in contents])
        if (path := self.out / MANIFEST).exists() and RegionsManifest.read(path) != manifest:
            log.warning("The regions in %s differ from the earlier ones, so prepare their captions again.", self.out)
        manifest.write(path)
        return manifest

    def _refuse_shared_names(self, contents: list[ShardContents]) -> None:
        """Rows of Parquet files and members of a tar can have one name, which captions could not tell apart."""
        first: dict[str, int] = {}
        for shard in contents:
            for name, file_hash in zip(shard.names, shard.photo_hashes or [], strict=False):
                if first.setdefault(name, file_hash) != file_hash:
                    raise UserError(
                        f"Two different photos in {self.images} are named {name}. "
                        "Give them distinct keys, or put their shards in separate folders."
                    )
