import json
import os
import shutil

import pytest
from PIL import Image, PngImagePlugin

from m3p import Retriever
from m3p.cli.main import run
from m3p.data.storage.dataset import Dataset
from m3p.data.storage.regions import MANIFEST, RegionsManifest, to_sample, write_regions
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.ingest.extract import Extraction
from m3p.ingest.shapes import Shapes
from m3p.reports.trial import Trial
from m3p.retrieval.training_photos import TRAINING_PHOTOS, TrainingPhotos, record_training_photos
from m3p.utils.errors import UserError
from tests.support import ALONE


def english(root):
    return [(Dataset(root).regions, Dataset(root).captions("train", "en"))]


@pytest.fixture
def run_dir(plain_run, data, tmp_path):
    record_training_photos(folder := tmp_path / "run", english(data), None)
    return shutil.copytree(plain_run, folder, dirs_exist_ok=True)


@pytest.fixture
def model(run_dir, tmp_path):
    export_model(run_dir, tmp_path / "model")
    return tmp_path / "model"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def prepare(regions, names, split):
    source, out = regions.with_suffix(".jsonl"), regions.with_suffix(".data")
    source.write_text("".join(json.dumps({"image": name, "caption": f"red {name}"}) + "\n" for name in names))
    run(["prepare", "captions", *["--test"] * (split == "test"), str(source), f"--regions={regions}", f"--out={out}"])
    return out


@pytest.fixture
def leaky(data, photos, tmp_path):
    """Other regions and captions, whose test split has two of the training photos under new names."""
    for number, photo in enumerate(sorted((data.parent / "images").glob("train-*"))[:2]):
        shutil.copy(photo, photos / f"u{number}.png")
    Extraction(photos, tmp_path / "again", shard_size=4).run(Shapes())
    return prepare(tmp_path / "again", names_in(photos), "test")


def dumped(source, images, folder, split):
    """Some images' regions, stored with no photos behind them."""
    regions, names = Dataset(source).regions, [f"row-{image}" for image in images]
    samples = ((name, to_sample(name, (9, 9), regions[image])) for name, image in zip(names, images, strict=True))
    shards = [write_regions(folder, "regions-000000", samples, {})]
    RegionsManifest(extractor=Shapes.info, images=len(names), shards=shards).write(folder / MANIFEST)
    return prepare(folder, names, split)


def overlap(model, data, **options):
    found = Evaluation(model, data, languages=["en"], **options).run(ALONE).training_overlap
    return found.images, found.checked


def evaluate(model, data, out, capsys, *options):
    capsys.readouterr()
    run(["evaluate", str(model), str(data), "--json", str(out), *options])
    return capsys.readouterr().out, json.loads(out.read_text())["training_overlap"]


def test_trained_photos_are_refused_and_counted_when_allowed(model, data, leaky, tmp_path, capsys):
    assert evaluate(model, data, tmp_path / "r.json", capsys)[1] == {"images": 0, "checked": "photos", "note": None}
    with pytest.raises(UserError, match=r"trained on 2 of these 21 test photos, such as u0\.png"):
        overlap(model, leaky)
    assert overlap(model, leaky, max_images=19) == (0, "photos")
    printed, stored = evaluate(model, leaky, tmp_path / "r.json", capsys, "--allow-trained-photos")
    assert stored["images"] == 2 and "trained on 2 of the 21 photos" in printed


def test_the_record_passes_to_descendants_and_saved_copies(model, run_dir, leaky, tmp_path):
    Retriever.from_pretrained(model).save_pretrained(tmp_path / "copy")
    for init in (tmp_path / "copy", min((run_dir / "checkpoints").glob("step-*"))):
        record_training_photos(child := tmp_path / f"from {init.name}", [], init)
        shutil.copy(child / TRAINING_PHOTOS, model)
        assert overlap(model, leaky, allow_trained_photos=True) == (2, "photos")


def test_a_model_from_the_hub_brings_its_record(model, tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        return shutil.copytree(model, tmp_path / "hub", ignore=lambda _, names: set(names) - set(allow_patterns))

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file, revision: model / file)
    Retriever.from_pretrained("some-lab/some-model").save_pretrained(tmp_path / "copy")
    assert len(TrainingPhotos.of_model(tmp_path / "copy").photos) == 96


def test_without_a_record_the_result_says_so_for_descendants_too(model, data, leaky, tmp_path, capsys):
    (model / TRAINING_PHOTOS).unlink()
    printed, stored = evaluate(model, leaky, tmp_path / "r.json", capsys)
    assert stored["checked"] == "unknown" and "It is unknown whether" in stored["note"] and stored["note"] in printed
    record_training_photos(tmp_path / "child", english(data), model)
    shutil.copy(tmp_path / "child" / TRAINING_PHOTOS, model)
    assert overlap(model, leaky, allow_trained_photos=True) == (2, "unknown")


def test_a_resumed_run_keeps_its_record_or_starts_an_incomplete_one(run_dir, data, tmp_path):
    for complete in (True, False):
        record_training_photos(run_dir, english(data), tmp_path / "gone")
        record = TrainingPhotos.of_model(run_dir)
        assert (record.complete, len(record.photos)) == (complete, 96)
        (run_dir / TRAINING_PHOTOS).unlink()


def test_a_run_with_no_checkpoint_is_recorded_afresh(data, tmp_path):
    record_training_photos(tmp_path / "run", english(data), None)
    record_training_photos(tmp_path / "run", [], None)
    record = TrainingPhotos.of_model(tmp_path / "run")
    assert (record.complete, len(record.photos)) == (True, 0)


def test_images_without_photo_bytes_are_compared_by_their_regions(model, data, tmp_path):
    held_out, trained = ([image for image, _ in Dataset(data).captions(split, "en")] for split in ("test", "train"))
    mixed = dumped(data, held_out[:5] + trained[:3], tmp_path / "mixed", "test")
    assert overlap(model, mixed, allow_trained_photos=True) == (3, "regions")

    source = dumped(data, held_out[3:7], tmp_path / "source", "train")
    record_training_photos(model, english(source), None)
    assert overlap(model, mixed, allow_trained_photos=True) == (2, "regions")
    assert overlap(model, data, allow_trained_photos=True) == (4, "regions")


def test_where_both_have_bytes_those_decide(model, data, photos, tmp_path):
    (text := PngImagePlugin.PngInfo()).add_text("note", "the same regions, from another file")
    Image.open(min((data.parent / "images").glob("train-*"))).save(photos / "u.png", pnginfo=text)
    Extraction(photos, tmp_path / "again").run(Shapes())
    assert overlap(model, prepare(tmp_path / "again", names_in(photos), "test")) == (0, "photos")


def test_a_damaged_record_is_refused(model, data):
    os.truncate(model / TRAINING_PHOTOS, 500)
    with pytest.raises(UserError, match=r"training-photos\.safetensors is damaged"):
        overlap(model, data)


def test_a_report_scores_the_training_split_and_says_so(run_dir, data):
    outcome = Trial(None, "train", max_images=5, examples=1, images=None).run(run_dir, data)
    assert "trained on 5 of the 5 photos" in outcome.results.protocol
