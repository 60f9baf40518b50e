"""The photos behind some of a data set's regions, for a baseline that reads photos."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image
from tqdm import tqdm

from m3p.data.storage.regions import RegionStore
from m3p.distributed.context import DistributedContext
from m3p.ingest.decoding import PhotoFile, load_batches
from m3p.ingest.photos import TAR, is_shard, list_photos, photo_files
from m3p.ingest.plan import photo_folder
from m3p.utils.errors import UserError

PHOTOS_AT_ONCE = 16
ADVICE = "Say where the photos are with --images."

log = logging.getLogger(__name__)


class SourcePhotos:
    """They are in `folder`, or by default where `m3p extract` read them."""

    def __init__(self, regions: RegionStore, images: Sequence[int], folder: Path | None) -> None:
        self._regions, self._images, self._named_by_user = regions, images, folder is not None
        if (found := folder or photo_folder(regions.folder)) is None:
            raise UserError(f"This model reads photos, and {regions.folder} came from a dump of features. {ADVICE}")
        if not found.is_dir():
            raise UserError(f"This model reads photos, and {found} is not a folder. {ADVICE}")
        self._folder, self._numbers = found, {regions.name(image): image for image in images}
        self._listed = self._find()

    def _find(self) -> list[str]:
        """The files that hold the photos. A dump may name a photo without its extension."""
        if all((self._folder / name).is_file() for name in self._numbers):
            return list(self._numbers)
        listed = list_photos(self._folder)
        if is_shard(listed[0]):
            tars = {str(parent) for name in self._numbers for parent in PurePosixPath(name).parents}
            return [name for name in listed if name in tars or not name.lower().endswith(TAR)]
        files: dict[str, list[str]] = {name: [name] for name in listed}
        for name in listed:
            files.setdefault(name.rpartition(".")[0], []).append(name)
        if bad := next((name for name in self._numbers if len(files.get(name, ())) != 1), None):
            raise UserError(f"{self._folder} has {'several photos' if bad in files else 'no photo'} {bad}. {ADVICE}")
        self._numbers = {files[name][0]: image for name, image in self._numbers.items()}
        return list(self._numbers)

    def batches(self, prepare: Callable[[Image.Image], Any], ranks: DistributedContext) -> Iterator[dict[int, Any]]:
        """This rank's share of the photos, each through `prepare`, by image number."""
        own = (each for n, each in enumerate(self._files()) if n // PHOTOS_AT_ONCE % ranks.world_size == ranks.rank)
        hashes, changed = self._hashes(), list[str]()
        total = -(-len(self._numbers) // (PHOTOS_AT_ONCE * ranks.world_size))
        loaded = load_batches(own, prepare, PHOTOS_AT_ONCE)
        for valid, errors in tqdm(
            loaded, "embed photos", total, False, unit="chunk", delay=2, mininterval=2, disable=not ranks.is_main
        ):
            if errors:
                raise UserError(f"Cannot read {self._folder / min(errors)}: {errors[min(errors)]}.")
            changed += [n for n, photo in valid if hashes.get(self._numbers[n], photo.file_hash) != photo.file_hash]
            if changed and not self._named_by_user:
                raise UserError(f"{self._folder / changed[0]} has changed since its regions were extracted. {ADVICE}")
            yield {self._numbers[name]: photo.value for name, photo in valid}
        if changed:
            log.warning("%d photos, such as %s, are not the files that were extracted.", len(changed), changed[0])

    def _files(self) -> Iterator[tuple[str, PhotoFile]]:
        missing = set(self._numbers)
        wanted = (each for each in photo_files(self._folder, self._listed) if each[0] in missing)
        for name, file in islice(wanted, len(missing)):
            missing.remove(name)
            yield name, file
        if missing:
            raise UserError(f"{self._folder} has no photo {min(missing)}. {ADVICE}")

    def _hashes(self) -> dict[int, int]:
        """Of the photos' bytes when they were extracted, where that is known."""
        return {
            image: found
            for numbers, (photos, _) in self._regions.identities_of(self._images)
            if photos is not None
            for image, found in zip(numbers.tolist(), photos.tolist(), strict=True)
        }
