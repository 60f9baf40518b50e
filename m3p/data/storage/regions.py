"""Each image's regions, stored once and addressed by the image's number. docs/formats.md describes the files."""

import io
import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_64_digest

from m3p.data.samples import Regions
from m3p.data.storage.shards import Shard, ShardReader, check_shard_files, write_shard
from m3p.inputs.extractor import ExtractorInfo
from m3p.utils.errors import UserError
from m3p.utils.records import Stored, added_later, write_record

MANIFEST = "manifest.json"
_BOXES, _CLASSES, _FEATURES, _JSON = range(4)

NamedSample = tuple[str, dict[str, bytes]]


class RegionsManifest(Stored):
    """`manifest.json` of a finished folder of regions."""

    format: str = "m3p-regions"
    version: int = 1
    extractor: ExtractorInfo
    images: int
    shards: list[Shard]


class ShardContents(Stored):
    """`NAME.json`: the names of a shard's images. It is written after the shard, so it also marks that as finished."""

    format: str = "m3p-regions-shard"
    version: int = 2
    shard: Shard
    names: list[str]
    broken: dict[str, str]  # the error of each photo that was left out
    photo_hashes: list[int] | None = added_later()  # of each image's photo; a dump has none
    files_stamp: str | None = added_later()  # of the source files' sizes and times, so a rerun need not read them
    checksum: str | None = added_later()  # of all the other fields; version 1 has none

    def write(self, path: Path) -> None:
        write_record(self.model_copy(update={"checksum": self._checksum()}), path)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the list, and raise a UserError unless it is whole and is that of the shard with its name."""
        contents = super().read(path)
        if contents.shard.name != path.stem:
            raise UserError(f"The list of names {path} belongs to another shard, {contents.shard.name}.")
        if contents.version > 1:
            valid = contents.checksum == contents._checksum()
        else:  # the shard repeats each name, under a checksum
            reader = ShardReader(path.parent, [contents.shard])
            stored = [json.loads(reader.read(0, sample, _JSON))["name"] for sample in range(contents.shard.samples)]
            valid = contents.names == stored
        if not valid:
            raise UserError(f"The list of names {path} is damaged: it does not match its checksum.")
        return contents

    def _checksum(self) -> str:
        return self.model_copy(update={"checksum": None}).digest()


def photo_hash(content: bytes) -> int:
    """A photo's identity: a signed 64-bit hash of its file's bytes."""
    return int.from_bytes(xxh3_64_digest(content), signed=True)


def _to_npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def _from_npy(content: bytes, dtype: DTypeLike) -> np.ndarray:
    # The format fixes the type, and parsing the header would cost more than the read.
    return np.frombuffer(content, dtype, offset=10 + int.from_bytes(content[8:10], "little"))


def to_sample(name: str, size: tuple[int, int], regions: Regions) -> dict[str, bytes]:
    """An image's members in a shard. `size` is the photo's width and height."""
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(regions.features, "<f2")
    if not np.isfinite(features).all():
        raise UserError(f"The features of {name} are not finite in half precision.")
    return {
        "boxes.npy": _to_npy(np.ascontiguousarray(regions.boxes, "<f4")),
        "classes.npy": _to_npy(np.ascontiguousarray(regions.classes, "<i4")),
        "features.npy": _to_npy(features),
        "json": json.dumps({"name": name, "width": size[0], "height": size[1]}).encode(),
    }


def write_regions(
    folder: Path,
    name: str,
    samples: Iterable[NamedSample],
    broken: dict[str, str],
    photo_hashes: list[int] | None = None,
    files_stamp: str | None = None,
) -> Shard:
    """Write a shard and then its `ShardContents`. `broken` and `photo_hashes` may be filled as the samples are made."""
    names = []

    def noting_names() -> Iterator[dict[str, bytes]]:
        for image, sample in samples:
            names.append(image)
            yield sample

    shard = write_shard(folder, name, noting_names())
    contents = ShardContents(
        shard=shard, names=names, broken=broken, photo_hashes=photo_hashes, files_stamp=files_stamp
    )
    contents.write(folder / f"{name}.json")
    return shard


def read_regions(reader: ShardReader, shard: int, sample: int) -> Regions:
    """The regions of one sample of a shard."""
    boxes = _from_npy(reader.read(shard, sample, _BOXES), "<f4").reshape(-1, 4)
    features = _from_npy(reader.read(shard, sample, _FEATURES), "<f2").reshape(len(boxes), -1)
    return Regions(features, boxes, _from_npy(reader.read(shard, sample, _CLASSES), "<i4"))


class Identities(NamedTuple):
    """What the images of one shard are recognised by in another folder of regions. Both are int64 [images]."""

    photos: np.ndarray | None  # hashes of the photos' bytes, if the extraction recorded them
    regions: np.ndarray  # hashes of the stored features and boxes


class RegionStore:
    """A finished folder of regions, read by image number."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = RegionsManifest.read(folder / MANIFEST)
        self._reader = ShardReader(folder, self.manifest.shards)
        self._starts = [0, *accumulate(shard.samples for shard in self.manifest.shards)]

    def __len__(self) -> int:
        return self.manifest.images

    def __getitem__(self, image: int) -> Regions:
        return read_regions(self._reader, *self._place(image))

    def shard_of(self, image: int) -> int:
        """The number of the shard that holds an image."""
        return bisect_right(self._starts, image) - 1

    def first_image(self, shard: int) -> int:
        """The number of a shard's first image."""
        return self._starts[shard]

    def description(self, image: int) -> dict[str, Any]:
        """The image's name, width and height."""
        return json.loads(self._reader.read(*self._place(image), _JSON))

    def name(self, image: int) -> str:
        """The name of the image's photo, or its id in a dump."""
        return self.description(image)["name"]

    def contents(self) -> Iterator[ShardContents]:
        """Each shard's list of names, checked against its checksum and the manifest."""
        return map(self._contents, self.manifest.shards)

    def names(self) -> Iterator[str]:
        """Every image's name, in order."""
        return (name for contents in self.contents() for name in contents.names)

    def identities(self, shard: int) -> Identities:
        """The identities of one shard's images. No features are read, as the shard's index has their checksums."""
        entry = self.manifest.shards[shard]
        check_shard_files(self.folder, [entry])
        photos, index = self._contents(entry).photo_hashes, np.load(self.folder / f"{entry.name}.index.npy")
        checksums = index.reshape(entry.samples, _JSON + 1, 3)[:, :, 2]
        regions = (checksums[:, _FEATURES] ^ checksums[:, _BOXES]).view(np.int64)
        return Identities(None if photos is None else np.array(photos, np.int64), regions)

    def identities_of(self, images: Iterable[int]) -> Iterator[tuple[np.ndarray, Identities]]:
        """A shard at a time: the numbers of its images among `images`, and their identities."""
        for shard, group in groupby(sorted(images), self.shard_of):
            numbers, (photos, stored) = np.fromiter(group, np.int64), self.identities(shard)
            places = numbers - self.first_image(shard)
            yield numbers, Identities(None if photos is None else photos[places], stored[places])

    def most_regions(self) -> int:
        """The number of regions of the image that has the most. Only the shards' indexes are read."""
        sizes = (
            np.load(self.folder / f"{shard.name}.index.npy").reshape(shard.samples, _JSON + 1, 3)[:, _BOXES, 1]
            for shard in self.manifest.shards
        )
        fullest = max((each.max(), self._starts[n] + int(each.argmax())) for n, each in enumerate(sizes) if len(each))
        return len(self[fullest[1]].boxes)

    def fingerprints(self) -> Iterator[int]:
        """One signed 64-bit identity for each image, in order: its photo's hash if recorded, else its regions'."""
        for photos, regions in map(self.identities, range(len(self.manifest.shards))):
            yield from (regions if photos is None else photos).tolist()

    def check_files(self) -> None:
        """Raise a UserError if a shard or its list of names is missing, truncated or damaged."""
        check_shard_files(self.folder, self.manifest.shards)
        for shard in self.manifest.shards:
            self._contents(shard)

    def _contents(self, shard: Shard) -> ShardContents:
        contents = ShardContents.read(path := self.folder / f"{shard.name}.json")
        if contents.shard != shard:
            raise UserError(f"The list of names {path} belongs to another shard than the manifest's.")
        return contents

    def _place(self, image: int) -> tuple[int, int]:
        shard = self.shard_of(image)
        return shard, image - self._starts[shard]
