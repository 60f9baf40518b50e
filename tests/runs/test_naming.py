import json
import shutil

import pytest
import torch

from m3p import Index, Retriever
from m3p.cli.main import run
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.runs.naming import find_model
from m3p.utils.errors import UserError
from tests.support import ALONE, contents, flip_byte, start_model, train, tuning


@pytest.fixture
def names(plain_run, tmp_path, monkeypatch):
    """The same model as a folder, a run, a checkpoint and a hub name, which the hub's client finds in its cache."""
    export_model(plain_run, tmp_path / "model")
    cached, commit = tmp_path / "hub" / "models--lab--model", "0" * 40
    shutil.copytree(tmp_path / "model", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return [str(tmp_path / "model"), str(plain_run), f"{plain_run}/checkpoints/step-00000010/", "lab/model"]


def test_every_name_is_the_same_model_in_every_command(names, data, photos, tmp_path):
    found = []
    for number, name in enumerate(names):
        out = tmp_path / str(number)
        run(["export", name, "--out", str(out / "copy")])
        Retriever.from_pretrained(name).save_pretrained(out / "saved")
        assert contents(out / "copy") == contents(out / "saved") == contents(tmp_path / "model")
        results = Evaluation(name, data, languages=["de"]).run(ALONE)
        assert (results.model.name, results.model.step, results.model.seed, results.data) == (name, 10, 0, str(data))
        hits = Index.build(name, photos, out / "index").search("red circle")
        found.append((results.languages, results.model.experiment, results.training_overlap, hits))
        run(["inspect", str(data), "--tokenizer", name, "--no-checksums"])
    assert all(each == found[0] for each in found)
    first, *others = (start_model(data, tuning(name), "finetune")[0].state_dict() for name in names)
    for weights in others:
        torch.testing.assert_close(weights, first, rtol=0, atol=0)


@pytest.mark.parametrize("number", [1, 3], ids=["run", "hub"])
def test_a_run_keeps_the_card_and_training_photos_of_its_init_and_resumes_without_it(names, number, data, tmp_path):
    changes = tuning(names[number]) | {"trainer.max_steps": 1, "optim.decay_steps": "null"}
    train(data, tmp_path / "run", changes, verb="finetune")
    shutil.rmtree(tmp_path / "hub")
    assert train(data, tmp_path / "run", changes | {"trainer.max_steps": 2}, verb="finetune").step == 2
    assert "> - 10 steps on" in find_model(tmp_path / "run").card()
    assert Evaluation(tmp_path / "run", data, languages=["en"]).run(ALONE).training_overlap.checked == "photos"


def test_an_unfinished_run_a_damaged_checkpoint_and_a_sweep_are_named_as_such(plain_run, tmp_path, caplog):
    copy = shutil.copytree(plain_run, tmp_path / "seed=0")
    with pytest.raises(UserError, match=r"several runs.*seed=0"):
        find_model(tmp_path)
    with pytest.raises(UserError, match=r"only a part.*seed=0\.$"):
        find_model(copy / "checkpoints")
    flip_byte(copy / "checkpoints/step-00000010/model.safetensors", -1)
    with pytest.raises(UserError, match="damaged"):
        find_model(copy / "checkpoints/step-00000010")
    shutil.rmtree(copy / "checkpoints/step-00000010")
    assert find_model(copy).origin().step == 5 and "is at step 5 of 10" in caplog.text


@pytest.mark.parametrize(
    ("section", "key", "value", "same"),
    [
        (None, "seed", 7, True),
        (None, "strategy", "zero2", True),
        ("data", "root", "moved", True),
        ("optim", "lr", 0.5, False),
        ("data", "negatives", 5, False),
        ("trainer", "max_steps", 9, False),
    ],
)
def test_runs_are_one_experiment_if_only_the_seed_or_the_machinery_differs(
    plain_run, tmp_path, section, key, value, same
):
    copy = shutil.copytree(plain_run, tmp_path / "run")
    record = json.loads((copy / "run.json").read_text())
    (record["settings"][section] if section else record["settings"])[key] = value
    (copy / "run.json").write_text(json.dumps(record))
    assert (find_model(copy).origin().experiment == find_model(plain_run).origin().experiment) == same
