import json
import logging
import os
import shutil
import signal

import pytest

from m3p.distributed.preemption import StopRequest
from m3p.export.native import export_model
from m3p.ingest.text import prepare_text
from m3p.runs.checkpoints import Checkpoints
from m3p.runs.record import find_checkpoint
from m3p.utils.errors import UserError
from tests.support import assert_identical, contents, flip_byte, metrics, saved_steps, train


@pytest.fixture
def run(plain_run, tmp_path):
    """A finished run with checkpoints of steps 5 and 10."""
    return shutil.copytree(plain_run, tmp_path / "run")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_lengthened_run_is_the_run_it_would_have_been(data, tmp_path, precision):
    changes = {"model.dropout": 0.1, "trainer.precision": precision, "batch.per_device": 6}
    train(data, tmp_path / "whole", changes)
    for steps in (4, 8, 10):
        train(data, tmp_path / "parts", changes | {"trainer.max_steps": steps})
    assert_identical(tmp_path / "parts", tmp_path / "whole")
    states = [(Checkpoints(tmp_path / name).all()[-1].folder / "state.json").read_text() for name in ("parts", "whole")]
    assert states[0] == states[1]


def test_an_fp16_overflow_is_reported_and_its_scale_resumed(data, tmp_path, caplog):
    changes = {"trainer.precision": "fp16", "objectives.xmlm.weight": 30}
    for steps in (4, 10):
        train(data, tmp_path / "parts", changes | {"trainer.max_steps": steps})
    assert "Step 1 overflowed fp16" in caplog.text
    train(data, tmp_path / "whole", changes)
    assert_identical(tmp_path / "parts", tmp_path / "whole")


def test_a_stop_request_finishes_the_step_and_saves(data, plain_run, tmp_path):
    stop = StopRequest()
    stop.signal = signal.SIGUSR1
    ending = train(data, tmp_path, stop=stop)
    assert (ending.step, ending.stopped_by, saved_steps(tmp_path)) == (1, signal.SIGUSR1, [1])
    assert train(data, tmp_path).stopped_by is None
    assert_identical(tmp_path, plain_run)


def test_a_finished_run_does_nothing(data, run):
    before = contents(run)
    assert train(data, run).step == 10
    assert contents(run) == before


def test_checkpoints_follow_the_clock_and_are_pruned(data, tmp_path):
    train(data, tmp_path, {"checkpoint.every_steps": 100, "checkpoint.every_minutes": 1e-9, "checkpoint.keep": 2})
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000009", "step-00000010"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("optimizer.safetensors", lambda path: os.truncate(path, 1000)),
        ("model.safetensors", lambda path: flip_byte(path, -5)),
        ("tokenizer.json", os.unlink),
        ("state.json", lambda path: os.truncate(path, 0)),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(data, run, plain_run, caplog, name, damage):
    damage(run / "checkpoints" / "step-00000010" / name)
    older = contents(run / "checkpoints" / "step-00000005")
    assert find_checkpoint(run, None).step == (
        10 if name == "optimizer.safetensors" else 5
    )  # export needs no optimiser
    caplog.clear()
    with caplog.at_level(logging.INFO, "m3p"):
        train(data, run)
    assert f"step-00000010/{name}" in caplog.text
    assert "from step 5" in caplog.text
    assert_identical(run, plain_run)
    assert contents(run / "checkpoints" / "step-00000005") == older
    assert len(list(run.glob("checkpoints/damaged-step-00000010-*/config.json"))) == 1


def test_with_every_checkpoint_damaged_the_run_is_not_overwritten(data, run):
    for path in run.glob("checkpoints/*/model.safetensors"):
        os.truncate(path, 10)
    before = contents(run)
    with pytest.raises(UserError, match="Every checkpoint"):
        train(data, run)
    assert contents(run) == before


def test_a_log_line_cut_short_by_a_kill_is_dropped(data, run, plain_run):
    shutil.rmtree(run / "checkpoints" / "step-00000010")
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:5]) + lines[5][:30])
    train(data, run)
    assert metrics(run) == metrics(plain_run)


@pytest.mark.parametrize(
    ("key", "before", "now"),
    [("seed", 0, 1), ("batch.pairs", 12, 16), ("model.layers", 2, 3), ("data.switching.alpha", 0.8, 0.1)],
)
def test_a_changed_experiment_is_refused_with_the_difference(data, run, key, before, now):
    untouched = contents(run)
    with pytest.raises(UserError, match=f"{key}: was {before}, is now {now}"):
        train(data, run, {key: now, "trainer.max_steps": 12})
    assert contents(run) == untouched


def test_moved_data_resumes_and_changed_data_does_not(own_data, run, tmp_path):
    assert train(own_data, run, {"trainer.max_steps": 11}).step == 11
    shutil.rmtree(own_data / "text" / "de")
    (tmp_path / "de.txt").write_text("eins\nzwei\n")
    prepare_text([tmp_path / "de.txt"], "de", own_data)
    with pytest.raises(UserError, match=r"the data's text/de: was \w+, is now \w+"):
        train(own_data, run, {"trainer.max_steps": 12})


def test_a_changed_rate_is_taken_and_recorded(data, run):
    train(data, run, {"optim.lr": 1e-5, "trainer.max_steps": 12})
    assert metrics(run)[-1]["lr"] == pytest.approx(1e-5 / 2)
    assert any(
        change.startswith("optim.lr") for change in json.loads((run / "run.json").read_text())["starts"][1]["changed"]
    )


def test_other_files_are_never_overwritten(data, run, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match="not from an m3p run"):
        train(data, folder)
    with pytest.raises(UserError, match="already exists"):
        export_model(run, folder, 5)
    assert [path.read_text() for path in folder.iterdir()] == ["mine"]
