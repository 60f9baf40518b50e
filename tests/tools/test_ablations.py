import json
import subprocess
import sys

import pytest
import transformers

from m3p.cli.main import run
from m3p.config.settings import flatten
from tests.support import REPOSITORY, SMALL, contents, save_tiny


@pytest.fixture
def ablate(data, tmp_path, monkeypatch):
    """The driver, with its commands run in this process. Returns its table, and the verbs that it ran."""
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    import ablations

    encoder = save_tiny(data, tmp_path / "bert", transformers.BertForMaskedLM)
    changes = SMALL | {"model.width": "null", "model.heads": "null", "trainer.max_steps": 2, "init": encoder}
    recipe = " ".join(f"{key}={value}" for key, value in changes.items())
    verbs = []

    def in_process(arguments, **options):
        verbs.append(arguments[3])
        if "--multirun" not in arguments:
            run(arguments[3:])
        # As SLURM would: the tasks of an array.
        for task in options["env"].get("SBATCH_ARRAY_INX", "").replace(",", " ").split():
            monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
            run(arguments[3:])
        return subprocess.CompletedProcess(arguments, 0)

    def ablate(*options):
        verbs.clear()
        fixed = [str(data), "--out", str(tmp_path / "out"), "--pretrain", recipe, "--finetune", recipe, "--seeds", "3"]
        monkeypatch.setattr(sys, "argv", ["ablations.py", *fixed, *options])
        ablations.main()
        return (tmp_path / "out" / "test.md").read_text().splitlines(), verbs

    monkeypatch.setattr(ablations, "run", in_process)
    return ablate


def test_rows_change_one_thing_share_their_pretraining_and_resume(ablate, tmp_path):
    rows = ["full", "no-switching-in-finetuning", "no-mc_mrm", "no-pretraining-switch-ru"]
    table, verbs = ablate("--switch-languages", "ru", "--rows", *rows)
    assert [line.split()[1].replace("\\_", "_") for line in table[2:]] == rows
    assert (verbs.count("pretrain"), verbs.count("finetune")) == (1, 1)

    def settings(verb, *keys):
        records = (
            flatten(json.loads(path.read_text())["settings"]) for path in tmp_path.glob(f"out/{verb}/*/run.json")
        )
        return sorted(str([record[key] for key in keys]) for record in records)

    assert settings("pretrain", "objectives.mc_mrm.enabled") == ["[False]", "[True]"]
    assert settings("finetune", "data.switching.alpha", "data.switching.languages") == [
        "[0.0, None]", "[0.8, None]", "[0.8, None]", "[0.8, ['ru']]",
    ]  # fmt: skip
    assert settings("finetune", "model.init").count(str([str(tmp_path / "bert")])) == 1

    assert all(each.endswith("+seed=3']") for each in settings("finetune", "model.init") if "bert']" not in each)

    before = contents(tmp_path / "out")
    assert ablate("--switch-languages", "ru", "--rows", *rows) == (table, [])
    assert contents(tmp_path / "out") == before
