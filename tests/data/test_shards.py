import os
import resource
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import webdataset

from m3p.data.storage.lines import LineStore, write_lines
from m3p.data.storage.regions import RegionsManifest, RegionStore
from m3p.data.storage.shards import MOST_OPEN_SHARDS, ShardReader, check_shard_files, open_shard_limit, write_shard
from m3p.utils.errors import UserError
from tests.support import flip_byte


def test_a_shard_has_the_bytes_that_webdataset_writes(tmp_path):
    name, samples = "é" * 60, [{"txt": b"x" * size, "a.npy": b"y"} for size in (0, 511, 512, 513)]
    shard = write_shard(tmp_path, name, samples)
    with webdataset.TarWriter(str(tmp_path / "theirs.tar"), encoder=False, mtime=0) as tar:
        for number, sample in enumerate(samples):
            tar.write({"__key__": f"{name}-{number:06d}", **sample})
    assert (tmp_path / f"{name}.tar").read_bytes() == (tmp_path / "theirs.tar").read_bytes()
    assert [ShardReader(tmp_path, [shard]).read(0, n, field=1) for n in range(4)] == [each["txt"] for each in samples]


def test_webdataset_reads_the_same_regions(data):
    store = RegionStore(data / "regions")
    samples = list(webdataset.WebDataset(str(data / "regions" / "regions-000000.tar"), shardshuffle=False).decode())
    assert [sample["json"]["name"] for sample in samples] == list(store.names())
    for number, sample in enumerate(samples):
        assert sample["features.npy"].dtype == np.float16
        for field in ("features", "boxes", "classes"):
            np.testing.assert_array_equal(getattr(store[number], field), sample[f"{field}.npy"])


@pytest.mark.parametrize("count", [0, 1, 12, 13, 50])
def test_lines_come_back_across_blocks_and_shards(tmp_path, count):
    lines = [f"ラ\u2028 {number}" for number in range(count)]
    store = LineStore(tmp_path, write_lines(tmp_path, "text", lines, lines_per_block=4, blocks_per_shard=3))
    assert list(store) == [store[number] for number in range(count)] == lines
    assert sum(store.lines.shard_lengths()) == count


@pytest.fixture
def two_open_shards(monkeypatch):
    monkeypatch.setattr("m3p.data.storage.shards.open_shard_limit", lambda: 2)


def open_files():
    return len(os.listdir("/dev/fd"))  # noqa: PTH208


def test_open_files_are_bounded_and_close_with_their_reader(tmp_path, two_open_shards):
    lines = [str(number) for number in range(10)]
    stored = write_lines(tmp_path, "text", lines, lines_per_block=1, blocks_per_shard=1)
    assert list(LineStore(tmp_path, stored)) == lines  # which also closes the shards of other tests
    before, store = open_files(), LineStore(tmp_path, stored)
    assert list(store) == lines
    assert open_files() == before + 4
    del store
    assert open_files() == before


@pytest.mark.parametrize(
    ("limits", "raised_to", "shards"),
    [((1024, 1024), [], 256), ((1024, 4096), [4096], 1024), ((1024, 10**6), [16384], MOST_OPEN_SHARDS)],
)
def test_open_shards_take_half_of_the_files_that_the_hard_limit_allows(monkeypatch, limits, raised_to, shards):
    raised = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits)
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: raised.append(new[0]))
    assert (open_shard_limit.__wrapped__(), raised) == (shards, raised_to)


def test_an_index_is_neither_kept_in_memory_nor_read_again_when_its_shard_reopens(tmp_path, two_open_shards):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    lines = [str(number) for number in range(2500)]
    store = LineStore(tmp_path, write_lines(tmp_path, "text", lines, lines_per_block=1, blocks_per_shard=500))
    index_size, numbers = (tmp_path / "text-000000.index.npy").stat().st_size, range(7, 2500, 500)
    tracemalloc.start()
    assert [store[number] for number in numbers] == lines[7::500]
    held = tracemalloc.take_snapshot().traces
    tracemalloc.stop()
    assert max(trace.size for trace in held) < index_size / 2
    before = bytes_read()
    assert [store[number] for number in numbers] == lines[7::500]
    assert bytes_read() - before < index_size / 10


@pytest.mark.parametrize("reopened", [False, True])
def test_an_index_that_is_damaged_during_a_run_is_named(tmp_path, two_open_shards, reopened):
    store = LineStore(tmp_path, write_lines(tmp_path, "text", "abc", lines_per_block=1, blocks_per_shard=1))
    assert list(store) == ["a", "b", "c"] if reopened else store[0] == "a"
    flip_byte(tmp_path / "text-000000.index.npy", -9)  # the top byte of the size
    with pytest.raises(UserError, match=r"text-000000\.index\.npy is damaged"):
        store[0]


DAMAGE = [
    ("text-000000.tar", lambda path: os.truncate(path, 600)),
    ("text-000000.tar", os.unlink),
    ("text-000000.index.npy", lambda path: flip_byte(path, -1)),
    ("text-000000.index.npy", os.unlink),
]


@pytest.mark.parametrize(("name", "damage"), [*DAMAGE, ("text-000000.tar", lambda path: flip_byte(path, 513))])
def test_a_damaged_shard_is_named(tmp_path, name, damage):
    store = LineStore(tmp_path, write_lines(tmp_path, "text", ["one", "two"]))
    damage(tmp_path / name)
    with pytest.raises(UserError, match=name):
        store[0]


@pytest.mark.parametrize(("name", "damage"), DAMAGE)
def test_checking_shard_files_names_a_damaged_one(tmp_path, name, damage):
    shards = write_lines(tmp_path, "text", ["one", "two"]).shards
    check_shard_files(tmp_path, shards)
    damage(tmp_path / name)
    with pytest.raises(UserError, match=name):
        check_shard_files(tmp_path, shards)


def test_a_later_format_version_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": "m3p-regions", "version": 2}')
    with pytest.raises(UserError, match=r"version 2.*Upgrade"):
        RegionsManifest.read(tmp_path / "manifest.json")
