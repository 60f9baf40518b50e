"""WebDataset tars that can be read in any order.

Beside `NAME.tar` lies `NAME.index.npy`, of shape [samples, fields, 3]: each member's offset, size and checksum.

    shard = write_shard(folder, "text-000000", [{"txt": b"one"}, {"txt": b"two"}])
    ShardReader(folder, [shard]).read(0, 1, field=0)  # b"two"
"""

import hashlib
import io
import os
import resource
import struct
import tarfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from xxhash import xxh3_64_intdigest

from m3p.utils.errors import UserError
from m3p.utils.files import atomic, sha256
from m3p.utils.records import Record

MOST_OPEN_SHARDS = 4096  # 100 languages, each with a shuffle window of 32 shards, and room for regions and captions
_ENTRY = struct.Struct("<3Q")  # a member's offset, size and checksum


class Shard(Record):
    """A manifest's entry for one tar and its index."""

    name: str
    samples: int
    size: int
    sha256: str
    index_sha256: str


def write_shard(folder: Path, name: str, samples: Iterable[Mapping[str, bytes]]) -> Shard:
    """Write a tar and its index. Fields are numbered in the alphabetical order of their extensions."""
    tar_path, index_path = folder / f"{name}.tar", folder / f"{name}.index.npy"
    entries = []
    # Not webdataset's writer, whose import brings in torch. The bytes are the same.
    with atomic(tar_path) as scratch, tarfile.open(scratch, "w") as tar:
        for number, sample in enumerate(samples):
            entries.append([_add(tar, f"{name}-{number:06d}.{field}", sample[field]) for field in sorted(sample)])
    index = np.array(entries, dtype=np.uint64)
    with atomic(index_path) as scratch, scratch.open("wb") as file:
        np.save(file, index)
    return Shard(
        name=name,
        samples=len(entries),
        size=tar_path.stat().st_size,
        sha256=sha256(tar_path),
        index_sha256=sha256(index_path),
    )


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> tuple[int, int, int]:
    """Append a member, and return its entry in the index."""
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.uname, member.gname = len(content), 0o444, "bigdata", "bigdata"
    tar.addfile(member, io.BytesIO(content))
    padded = len(content) + -len(content) % tarfile.BLOCKSIZE
    return tar.offset - padded, len(content), xxh3_64_intdigest(content)


def _checked_index(folder: Path, shard: Shard) -> bytes:
    """The content of a shard's index file, once its checksum and the tar's size match the manifest."""
    tar_path, index_path = folder / f"{shard.name}.tar", folder / f"{shard.name}.index.npy"
    try:
        index, size = index_path.read_bytes(), tar_path.stat().st_size
    except OSError as error:
        raise UserError(f"The shard file {error.filename} cannot be read: {error.strerror}.") from None
    if hashlib.sha256(index).hexdigest() != shard.index_sha256:
        raise UserError(f"The shard index {index_path} is damaged: it does not match the manifest's checksum.")
    if size != shard.size:
        raise UserError(f"The shard {tar_path} is damaged: it has {size:,} bytes, not {shard.size:,}.")
    return index


def check_shard_files(folder: Path, shards: Iterable[Shard]) -> None:
    """Raise a UserError that names the first missing or wrong-sized tar, or missing or altered index.

    The tars are not read, so this is quick at any size. `m3p inspect` reads them.
    """
    for shard in shards:
        _checked_index(folder, shard)


class _Descriptor:
    """A file that is open for reading until the last reference to this object goes."""

    def __init__(self, path: str) -> None:
        try:
            self.number = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"The shard file {path} cannot be read: {error.strerror}.") from None
        status = os.fstat(self.number)
        self.identity = status.st_ino, status.st_size, status.st_mtime_ns

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone as Python exits
        if hasattr(self, "number"):
            close(self.number)


class _ShardFiles:
    """One shard's tar and index. The index is verified once and then read an entry at a time, never kept in memory.

    Reopening a shard therefore costs a few system calls, and memory does not grow with the shards in use.
    """

    def __init__(self, folder: Path, shard: Shard) -> None:
        self._folder, self._shard = folder, shard
        self._tar_path, self._index_path = (f"{folder / shard.name}{ending}" for ending in (".tar", ".index.npy"))
        self._verified: object = None  # the identities of the two files when they were last checked
        self._header_size = self._fields = 0

    def read(self, sample: int, field: int) -> bytes:
        tar, index = _open_shards.get(self) or self._open()
        if not (0 <= sample < self._shard.samples and 0 <= field < self._fields):
            raise IndexError(f"{self._tar_path} has no sample {sample} with a field {field}.")
        entry = os.pread(index.number, _ENTRY.size, self._header_size + (sample * self._fields + field) * _ENTRY.size)
        if len(entry) == _ENTRY.size:
            offset, size, checksum = _ENTRY.unpack(entry)
            if offset + size <= self._shard.size:
                content = os.pread(tar.number, size, offset)
                if xxh3_64_intdigest(content) == checksum:
                    return content
        _checked_index(self._folder, self._shard)  # names the index, if that is what has changed
        raise UserError(f"The shard {self._tar_path} is damaged: sample {sample} does not match its checksum.")

    def _open(self) -> tuple[_Descriptor, _Descriptor]:
        while len(_open_shards) >= open_shard_limit():
            _open_shards.pop(next(iter(_open_shards)), None)
        tar, index = _Descriptor(self._tar_path), _Descriptor(self._index_path)
        if self._verified != (tar.identity, index.identity):
            content = _checked_index(self._folder, self._shard)
            entries = np.load(io.BytesIO(content))
            self._header_size, self._fields = len(content) - entries.nbytes, entries.shape[1] if entries.size else 0
            self._verified = tar.identity, index.identity
        _open_shards[self] = tar, index
        return tar, index


# Shared by all readers, oldest first, so that a process's open files are bounded however many languages there are.
# A shard closes when its reader is dropped. A forked worker can use what it inherits, as pread has no file position.
_open_shards: WeakKeyDictionary[_ShardFiles, tuple[_Descriptor, _Descriptor]] = WeakKeyDictionary()


@cache
def open_shard_limit() -> int:
    """How many shards a process keeps open. At two files each, they take up to half of its limit on open files.

    Opening is slow on a network file system, so the soft limit, often 1,024, is raised where the hard limit allows.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = 4 * MOST_OPEN_SHARDS if hard == resource.RLIM_INFINITY else min(4 * MOST_OPEN_SHARDS, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(1, allowed // 4)


class ShardReader:
    """Random access to the samples of some shards in one folder. Every read is checked against its checksum."""

    def __init__(self, folder: Path, shards: Sequence[Shard]) -> None:
        self.folder = folder
        self.shards = shards
        self._files: dict[int, _ShardFiles] = {}

    def read(self, shard: int, sample: int, field: int) -> bytes:
        if (files := self._files.get(shard)) is None:
            files = self._files[shard] = _ShardFiles(self.folder, self.shards[shard])
        return files.read(sample, field)
