import json
import subprocess
import sys

import pytest

from m3p.cli.main import run
from m3p.utils.errors import UserError
from tests.support import contents, m3p, overrides, tuning


def test_help_imports_nothing_heavy():
    trace = subprocess.run([sys.executable, "-X", "importtime", "-m", "m3p", "--help"], capture_output=True, text=True)
    assert "pretrain" in trace.stdout
    imported = {line.rpartition("|")[2].strip() for line in trace.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "hydra", "pydantic", "transformers"}


def test_the_verbs_lead_from_photos_to_a_score(data, tmp_path):
    sources, regions, root = data.parent / "sources", tmp_path / "regions", tmp_path / "data"
    for command in [
        ["extract", data.parent / "images", "--out", regions, "--detector", "shapes"],
        ["prepare", "captions", sources / "captions.jsonl", "--regions", regions, "--out", root],
        *(["prepare", "text", path, "--language", path.stem, "--out", root] for path in sources.glob("text/*")),
        ["prepare", "dictionaries", sources / "dictionaries", "--out", root],
        ["prepare", "vocabulary", "--size", 200, "--out", root],
        ["pretrain", *overrides(root, tmp_path / "run")],
        ["export", tmp_path / "run", "--out", tmp_path / "pretrained"],
        ["finetune", *overrides(root, tmp_path / "tuning", tuning(tmp_path / "pretrained"))],
        ["export", tmp_path / "tuning", "--out", tmp_path / "model"],
        ["evaluate", tmp_path / "model", root, "--split", "val", "--json", tmp_path / "results.json"],
    ]:
        run(list(map(str, command)))
    assert contents(root / "text") == contents(data / "text")
    assert sorted(map(str, contents(tmp_path / "model"))) == [
        "README.md", "config.json", "model.safetensors", "origin.json", "tokenizer.json", "tokenizer_config.json",
        "training-photos.safetensors",
    ]  # fmt: skip
    russian = json.loads((tmp_path / "results.json").read_text())["languages"]["ru"]
    assert (russian["images"], russian["captions"]) == (12, 12)
    assert 0 < russian["mean_recall"] <= 100


def test_a_mistake_is_one_sentence_and_a_failing_status(tmp_path):
    output = m3p("pretrain", "data.root=a", "run_dir=b", "optim.lr=-1", status=1, cwd=tmp_path)
    assert output == "m3p: optim.lr=-1: input should be greater than 0.\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("extract nowhere --out out", "nowhere is not a folder"),
        ("extract . --out out --part 2 --parts 2", "--part must be"),
        ("extract . --out out --grid 2", "--grid does not apply"),
        ("extract . --out out --views 2", "--views does not apply"),
        ("prepare text nowhere --language de --out out", "Cannot read nowhere"),
        ("prepare text nowhere --language ../de --out out", "not a language code"),
        ("prepare multi30k nowhere --regions {data}/regions --out out", "clone of the multi30k"),
        ("pretrain data.root=nowhere run_dir=run", "no data set at nowhere"),
        ("pretrain data.root={data} run_dir=run data.switching.languages=[fi]", "no en-fi dictionary"),
        ("pretrain data.root={data} run_dir=run data.text_languages=[fi]", "no text in fi"),
        ("export nowhere --out model", "no model at nowhere"),
        ("export {run} --out model --step 7", r"only of \[5, 10\]"),
        ("evaluate {run}/checkpoints/step-00000010 {data} --step 5", "is not a run"),
        ("evaluate {data} {data}", "config.json is missing"),
        ("pretrain data.root={data} run_dir=run seed=0,1", "Add --multirun"),
        ("evaluate {run} {data} --split dev", "train, val, test"),
        ("index nowhere {data} --out out", "holds no photos"),
        ("index nowhere {data}/../images --out out", "no model at nowhere"),
        ("index nowhere {data}/../images --out {data}", "already holds other files"),
        ("search nowhere dog", "nowhere/index.json is missing"),
        ("report nowhere", "nowhere/run.json is missing"),
        ("import {run}/run.json --out model", "not written by torch.save"),
        ("report {run} --images nowhere", "nowhere is not a folder"),
        ("report {run} --out {run}/run.json", "holds something else"),
        ("report {run} --out {run}", "not a file that can be written"),
        ("evaluate {run} {data} --json {run}/run.json", "holds something else"),
        ("evaluate {data} {run}/checkpoints/step-00000010", "is a model, not a data set"),
        ("inspect {data} --html {data}/../images/val-00096.png", "holds something else"),
        ("search index dog --json {run}/run.json", "holds something else"),
        ("search index --json red circle", "Put --json after the query"),
        ("baseline score --linguistic a --visual b --pairs c --json {run}/run.json", "holds something else"),
        ("pretrain experiment=demo data.root={data} run_dir={run}/checkpoints/step-00000010", "not from an m3p run"),
        ("demo --out {run}", "already holds other files"),
    ],
)
def test_mistakes_are_explained(data, plain_run, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        run(command.format(data=data, run=plain_run).split())


def test_commands_import_only_what_they_use(data, exported, tmp_path):
    sources = data.parent / "sources"
    for command, unused in [
        (f"prepare captions {sources}/captions.jsonl --regions {data}/regions --out data", "torch"),
        (f"evaluate {exported} data --languages en --json results.json", "torch._dynamo"),
        ("table results.json", "torch"),
    ]:
        imports = m3p(*command.split(), cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1", "CUDA_VISIBLE_DEVICES": ""})
        assert " numpy\n" in imports and f" {unused}\n" not in imports, command


def test_an_output_in_an_object_store_is_refused_and_makes_no_folder(plain_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="s3:// is not a file system"):
        run(["export", str(plain_run), "--out", "s3://bucket/model"])
    assert not list(tmp_path.iterdir())
