import json
import signal
import time
from pathlib import Path

import pytest

from m3p.cli.main import run
from m3p.config.compose import load_settings
from m3p.config.sweep import Sweep
from m3p.utils.errors import UserError
from tests.cluster.helpers import fault, wait_for
from tests.support import assert_identical, finish, m3p, overrides, saved_steps, start

PATHS = ["data.root=data", "run_dir=a,b"]


def test_each_combination_has_a_folder_that_more_seeds_do_not_move():
    swept = ["optim.lr=1e-4,0.5", "data.switching.languages=[de,fr],[ru]", "init=pre/seed=${seed}", *PATHS]
    few, many = list(Sweep("finetune", swept)), list(Sweep("finetune", ["seed=range(3)", *swept]))
    assert len({each.folder for each in many}) == 12 and [each.folder for each in many[:4]] == [f for f, _ in few]
    assert many[-1].folder == Path("a,b/data.switching.languages=ru+optim.lr=0.5+seed=2")
    last = load_settings("finetune", many[-1].overrides)
    assert (last.run_dir, last.model.init, last.optim.lr) == (many[-1].folder, "pre/seed=2", 0.5)
    assert last.data.switching.languages == ("ru",)
    inits = [load_settings("finetune", each.overrides).model.init for each in Sweep("finetune", ["init=a/b,1", *PATHS])]
    assert inits == ["a/b", "1"]


@pytest.mark.parametrize(
    ("setting", "env", "message"),
    [
        ("seed=0,0", {}, "share a folder"),
        ("seed=range(1000000000)", {}, "at most 1,000"),
        ("seed=interval(0,1)", {}, "fixed order"),
        ("seed=0,", {}, "without spaces"),
        ("seed=range(0)", {}, "no values"),
        ("optim.lr=1,-1", {}, "optim.lr=-1"),
        ("seed=0,1", {"SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_MAX": "2"}, "--array=0-1"),
        ("seed=0,1", {"RANK": "0", "WORLD_SIZE": "2"}, "must be a job array"),
    ],
)
def test_a_bad_sweep_starts_no_run(setting, env, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        run(["pretrain", setting, "--multirun", *PATHS])
    assert not list(tmp_path.iterdir())


@pytest.mark.cluster
def test_runs_in_turn_stop_on_a_signal_and_resume_past_one_that_fails(data, plain_run, tmp_path):
    folder, flag = tmp_path / "sweep", tmp_path / "paused"
    command = "pretrain", "--multirun", *overrides(data, folder, {"seed": "0,1,2"})
    sweep = start(*command, env=fault("pause after 6 0", flag) | {"RANK": "0"})  # the fault goes by rank
    wait_for(flag.exists)
    sweep.send_signal(signal.SIGTERM)
    time.sleep(1)  # for the sweep to pass it on
    flag.unlink()
    assert "stopped in run 1 of 3" in finish(sweep)
    assert [each.name for each in folder.iterdir()] == ["seed=0"] and saved_steps(folder / "seed=0") == [5, 7]

    (folder / "seed=1").mkdir()
    (folder / "seed=1/metrics.jsonl").write_text("someone else's")
    assert f"1 of the 3 runs failed: {folder / 'seed=1'}" in m3p(*command, status=1)
    assert_identical(folder / "seed=0", plain_run)
    assert json.loads((folder / "seed=2/run.json").read_text())["settings"]["seed"] == 2
    assert saved_steps(folder / "seed=2") == [5, 10]
