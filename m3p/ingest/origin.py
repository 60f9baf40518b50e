"""Whether a folder that captions name is the one whose photos were extracted."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from m3p.data.storage.regions import RegionStore, photo_hash
from m3p.ingest.names import name_parts
from m3p.ingest.photos import find_photo
from m3p.ingest.plan import photo_folder

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


class Origin:
    """The folder that a set of regions was extracted from. A dump has none, so it confirms and rules out nothing."""

    def __init__(self, store: RegionStore) -> None:
        self._store, self.folder = store, photo_folder(store.folder)

    def is_called(self, prefix: str) -> bool:
        """Whether `prefix` is this folder's path, or the end of it."""
        if self.folder is None:
            return False
        if name_parts(f"{self.folder}/x").folder.endswith(f"/{prefix}"):
            return True
        return os.path.realpath(prefix) == str(self.folder)

    def rules_out(self, prefix: str, examples: Sequence[tuple[int, str, str]]) -> bool:
        """Whether `prefix` is some other folder, and not a copy of this one or an earlier name for it.

        Each example is an image's number, its name in the regions, and the name under `prefix` that would match it.
        """
        if self.folder is None:
            return False
        for place in _places(PurePosixPath(prefix), self.folder):
            same = [self._holds(place, *example) for example in examples]
            if any(each is not None for each in same):
                return False in same
        if Path(prefix).is_absolute() and os.path.isdir(prefix) and Path(prefix).name != self.folder.name:  # noqa: PTH112
            return True
        # With no photo to compare, `val/images` is still not `train/images`.
        ends = (
            [_SPLIT_WORD.findall(part.lower()) for part in path.parts[:-3:-1]] for path in (Path(prefix), self.folder)
        )
        return any(named and own and named != own for named, own in zip(*ends, strict=False))

    def _holds(self, place: Path, image: int, *names: str) -> bool | None:
        """Whether `place` has the image's photo (True) or a different one (False) under one of `names`."""
        found = next((each for name in names if (each := _hash_of(place, name)) is not None), None)
        own = None if found is None else self._own_hash(image, names[0])
        return None if own is None else own == found

    def _own_hash(self, image: int, name: str) -> int | None:
        shard = self._store.shard_of(image)
        if (hashes := self._store.identities(shard).photos) is not None:
            return int(hashes[image - sum(each.samples for each in self._store.manifest.shards[:shard])])
        return _hash_of(self.folder, name) if self.folder else None  # older regions recorded no hashes


def _places(prefix: PurePosixPath, extracted: Path) -> list[Path]:
    """The other folders that `prefix` may be, likeliest first.

    That is as it is given, then from the extracted folder or any above it, and then only its end, as a sibling.
    """
    parts = [part for part in prefix.parts if part != "/"]
    whole = [above.joinpath(*parts) for above in (extracted, *extracted.parents)]
    ends = [above.joinpath(*parts[-depth:]) for depth, above in enumerate(extracted.parents[: len(parts)], 1)]
    places = [Path(prefix), *whole, *reversed(ends)]
    return [place for place in places if place != extracted and os.access(f"{place}/", os.R_OK | os.X_OK)]


def _hash_of(folder: Path, name: str) -> int | None:
    if (file := find_photo(folder, name)) is None:
        return None
    return photo_hash(file.read_bytes() if isinstance(file, Path) else file.read())
