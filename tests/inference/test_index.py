import json
import shutil
from pathlib import Path

import pytest

from m3p import Index, Retriever, UserError
from m3p.cli.main import run
from m3p.export.native import export_model
from m3p.inference.index import update_index
from m3p.ingest.shapes import Shapes
from tests.support import contents

pytestmark = pytest.mark.usefixtures("fp32")

QUERY = "красный круг слева"


@pytest.fixture
def index(exported, photos, tmp_path):
    update_index(exported, photos, tmp_path / "index")
    return tmp_path / "index"


@pytest.fixture
def detected(monkeypatch):
    """Each photo that the detector is shown from now on."""
    seen, detect = [], Shapes.detect
    monkeypatch.setattr(Shapes, "detect", lambda self, photos: seen.extend(photos) or detect(self, photos))
    return seen


def assert_as_without_an_index(index, model, photos):
    expected = Retriever.from_pretrained(model).search(QUERY, sorted(photos.rglob("*.png")), 99)
    found = Index(index).search(QUERY, 99)
    assert [hit.file for hit in found] == [hit.file for hit in expected]
    assert [hit.score for hit in found] == pytest.approx([hit.score for hit in expected], abs=1e-4)


def test_indexing_again_reads_only_what_changed(index, exported, data, photos, detected, caplog):
    assert (update_index(exported, photos, index), detected) == ((0, 19, 0, 0), [])
    gone, replaced, spoilt, *_ = sorted(photos.iterdir())
    (photos / "more").mkdir()
    for source, target in (("val-00096.png", photos / "more/新.png"), ("val-00097.png", replaced)):
        shutil.copy(data.parent / "images" / source, target)
    gone.unlink()
    spoilt.write_bytes(b"no photo")
    assert (update_index(exported, photos, index), len(detected)) == ((2, 16, 1, 1), 2)
    assert spoilt.name in caplog.text
    spoilt.unlink()
    assert_as_without_an_index(index, exported, photos)


def test_an_interrupted_index_says_so_and_is_finished(exported, photos, tmp_path, monkeypatch, caplog):
    def detect(self, batch, real=Shapes.detect):
        if len(batch) < 16:
            raise KeyboardInterrupt
        return real(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Shapes, "detect", detect)
        update_index(exported, photos, tmp_path / "index")
    assert len(Index(tmp_path / "index")) == 16
    assert "only 16 photos so far" in caplog.text
    assert update_index(exported, photos, tmp_path / "index") == (3, 16, 0, 0)
    assert_as_without_an_index(tmp_path / "index", exported, photos)


def test_another_model_or_folder_is_refused_and_changes_nothing(index, exported, plain_run, data, photos, tmp_path):
    export_model(plain_run, other := tmp_path / "other", 5)
    before = contents(index)
    for call, message in [
        (lambda: update_index(other, photos, index), "another model"),
        (lambda: update_index(exported, data.parent / "images", index), "is an index of"),
        (lambda: Index(index, other), "is not the model"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert contents(index) == before


def test_the_model_and_the_photos_may_move(exported, photos, tmp_path):
    Index.build(shutil.copytree(exported, tmp_path / "model"), photos, index := tmp_path / "index")
    model, photos = (tmp_path / "model").rename(tmp_path / "model 2"), photos.rename(tmp_path / "photos 2")
    with pytest.raises(UserError, match="--model"):
        Index(index)
    assert len(Index(index, model)) == 19
    assert update_index(model, photos, index) == (0, 19, 0, 0)
    assert_as_without_an_index(index, model, photos)


def test_other_photos_cannot_take_over_while_its_own_are_away(index, exported, photos, tmp_path, caplog):
    (other := tmp_path / "other").mkdir()
    shutil.copy(min(photos.iterdir()), other)
    photos.rename(tmp_path / "unmounted")
    with pytest.raises(UserError, match="is an index of"):
        update_index(exported, other, index)
    assert len(Index(index).search(QUERY, 99)) == 19
    assert "Run m3p index again" in caplog.text


def test_linked_folders_are_followed_but_not_in_circles(exported, photos, tmp_path):
    (top := tmp_path / "top").mkdir()
    for link, target in ((top / "linked", photos), (top / "up", tmp_path), (photos / "back", top)):
        link.symlink_to(target)
    hits = Index.build(exported, top, tmp_path / "index").search(QUERY, 99)
    assert sorted(hit.file for hit in hits) == sorted((top / "linked").glob("*.png"))


@pytest.mark.parametrize("how", ["dangling", "empty mount point", "linked photos"])
def test_the_photos_of_a_linked_folder_are_kept_while_it_is_offline(exported, photos, tmp_path, caplog, how):
    (top := tmp_path / "top").mkdir()
    for name in ("kept.png", "deleted.png"):
        shutil.copy(min(photos.iterdir()), top / name)
    for target in photos.iterdir() if how == "linked photos" else [photos]:
        (top / target.name).symlink_to(target)
    assert update_index(exported, top, index := tmp_path / "index") == (21, 0, 0, 0)

    away = photos.rename(tmp_path / "away")
    if how == "empty mount point":
        photos.mkdir()
    (top / "deleted.png").unlink()
    assert update_index(exported, top, index) == (0, 20, 1, 0)
    assert "which is offline" in caplog.text
    away.replace(photos)
    assert update_index(exported, top, index) == (0, 20, 0, 0)

    for link in filter(Path.is_symlink, list(top.iterdir())):
        link.unlink()
    assert update_index(exported, top, index) == (0, 1, 19, 0)


def test_a_damaged_index_is_explained(index):
    (index / "photos.sqlite").write_bytes(b"something else entirely")
    with pytest.raises(UserError, match=r"Cannot use .*photos\.sqlite"):
        Index(index)


def test_the_table_and_the_json_name_the_same_files(exported, photos, tmp_path, capsys):
    min(photos.iterdir()).rename(photos / "two\nlines \x1b[2J.png")
    run(["index", str(exported), str(photos), "--out", index := str(tmp_path / "index")])
    assert "19 photos (19 read," in capsys.readouterr().out
    run(["search", index, "x", "--json", str(tmp_path / "hits.json")])  # which the next may replace
    capsys.readouterr()
    run(["search", index, *QUERY.split(), "-k", "19", "--json", str(tmp_path / "hits.json")])
    _, *rows = capsys.readouterr().out.splitlines()
    run(["search", index, QUERY, "-k", "19", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found == json.loads((tmp_path / "hits.json").read_text())
    assert [hit["file"] for hit in found["hits"]] == [str(hit.file) for hit in Index(index).search(QUERY, 19)]
    assert all(
        row.isprintable() and repr(hit["file"])[1:-1] in row for row, hit in zip(rows, found["hits"], strict=True)
    )
