import errno
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file

from m3p.export.native import export_model
from m3p.model import folder
from m3p.runs.checkpoints import Checkpoints
from m3p.training.callbacks.checkpointer import Checkpointer
from m3p.utils.errors import UserError
from tests.support import assert_identical, metrics, saved_steps, train


def test_training_goes_on_during_a_save_which_still_holds_its_own_step(data, plain_run, tmp_path, monkeypatch):
    save, on_step_end, later = Checkpoints.save, Checkpointer.on_step_end, threading.Event()

    def held_back(checkpoints, snapshot):
        assert later.wait(120), "training waited for the save"
        save(checkpoints, snapshot)

    def note(checkpointer, trainer, module):
        if trainer.global_step == 9:
            later.set()
        on_step_end(checkpointer, trainer, module)

    monkeypatch.setattr(Checkpoints, "save", held_back)
    monkeypatch.setattr(Checkpointer, "on_step_end", note)
    train(data, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000010")
    train(data, tmp_path)
    assert_identical(tmp_path, plain_run)


def test_a_failed_background_save_stops_the_run_and_prunes_nothing(data, tmp_path, monkeypatch):
    changes = {"checkpoint.keep": 1, "trainer.max_steps": 1000, "checkpoint.every_steps": 500}
    train(data, tmp_path, changes | {"trainer.max_steps": 2})

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder, "save_tensors", full)
    with pytest.raises(UserError, match=r"Cannot save .*step-00000003: No space left"):
        train(data, tmp_path, changes | {"checkpoint.keep_every": 3})
    assert saved_steps(tmp_path) == [2]
    assert metrics(tmp_path)[-1]["step"] <= 6


def test_milestones_outlive_timed_saves(data, tmp_path):
    train(data, tmp_path, {"checkpoint.every_minutes": 1e-9, "checkpoint.keep": 1, "checkpoint.keep_every": 4})
    assert saved_steps(tmp_path) == [4, 8, 10]


def test_export_needs_no_optimiser_state(plain_run, tmp_path):
    run = shutil.copytree(plain_run, tmp_path / "run")
    for path in run.glob("checkpoints/*/optimizer.safetensors"):
        path.unlink()
    assert [export_model(run, tmp_path / f"model-{step}", step).origin().step for step in (None, 5)] == [10, 5]
    weights = (tmp_path / "model-5", run / "checkpoints" / "step-00000005")
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in weights), rtol=0, atol=0)
