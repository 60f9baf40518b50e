import os
import random
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from m3p.demo.languages import LANGUAGES
from m3p.demo.pipeline import make_data
from m3p.demo.scenes import distinct_scenes, draw
from m3p.export.native import export_model
from m3p.ingest.captions import Row, prepare_captions
from m3p.ingest.extract import Extraction
from m3p.ingest.parallel import prepare_parallel
from m3p.ingest.shapes import Shapes
from m3p.model.config import ModelConfig
from m3p.model.folder import CONFIG
from m3p.utils.records import read_record, write_record

pytest.register_assert_rewrite("tests.support")

from tests.support import REPOSITORY, SCENES, train  # noqa: E402


@pytest.fixture(autouse=True)
def _restore_signal_handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A small data set of generated scenes. Its photos are in `data.parent / "images"`."""
    return make_data(tmp_path_factory.mktemp("scenes"), SCENES)


@pytest.fixture
def own_data(data, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(data, tmp_path / "own-data")


@pytest.fixture(scope="session")
def plain_run(data, tmp_path_factory):
    """Ten steps in one process, with no accumulation and no dropout."""
    run = tmp_path_factory.mktemp("plain")
    train(data, run)
    return run


@pytest.fixture(scope="session")
def exported(plain_run, tmp_path_factory):
    """It reranks, as if validation had chosen to."""
    model = tmp_path_factory.mktemp("exported") / "model"
    export_model(plain_run, model)
    write_record(replace(read_record(ModelConfig, model / CONFIG), match_weight=0.5), model / CONFIG)
    return model


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("M3P_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
    assert folder.is_dir(), "Set M3P_TEST_DATA; docs/architecture.md says what the folder holds."
    return folder


@pytest.fixture
def photos(data, tmp_path):
    """A folder of the 19 test scenes, which a test may change."""
    (folder := tmp_path / "photos").mkdir()
    for photo in (data.parent / "images").glob("test-*"):
        shutil.copy(photo, folder)
    return folder


@pytest.fixture
def fp32(monkeypatch):
    """Inference without bf16's rounding, on any CPU."""
    monkeypatch.setattr("m3p.utils.hardware.has_bf16", lambda device: False)


@pytest.fixture(scope="session")
def translated(data, tmp_path_factory):
    """`data` with parallel text from English into German, and a third as much into Russian."""
    root = shutil.copytree(data, tmp_path_factory.mktemp("translated") / "data")
    scenes = distinct_scenes(300, random.Random(1))
    for code, count in (("de", 300), ("ru", 100)):
        files = [root.parent / f"{code}-pairs.{each}" for each in ("en", code)]
        for file in files:
            file.write_text("".join(LANGUAGES[file.suffix[1:]].describe(scene) + "\n" for scene in scenes[:count]))
        prepare_parallel(files, ["en", code], root)
    return root


@pytest.fixture(scope="session")
def other_data(data, tmp_path_factory):
    """A data set with its own regions and no text. It trains on three test photos of `data`, and tests on two that
    `data` trains on. Its photos are named `new-N`, `was-test-N` and `was-train-N`."""
    folder, images, rng = tmp_path_factory.mktemp("other"), data.parent / "images", random.Random(2)
    (photos := folder / "photos").mkdir()
    rows = []
    for number, scene in enumerate(distinct_scenes(36, rng)):
        draw(scene, rng).save(photos / f"new-{number}.png")
        rows.append(Row(f"new-{number}.png", LANGUAGES["en"].describe(scene), "en", "train" if number < 30 else "val"))
    for was, split, count in (("test", "train", 3), ("train", "test", 2)):
        for number, photo in enumerate(sorted(images.glob(f"{was}-*"))[:count]):
            shutil.copy(photo, photos / f"was-{was}-{number}.png")
            rows += [
                Row(f"was-{was}-{number}.png", f"a {word} circle {number}", "en", split) for word in ("red", "blue")
            ]
    Extraction(photos, folder / "regions", shard_size=8).run(Shapes())
    prepare_captions(rows, folder / "regions", folder / "data")
    return folder / "data"
