import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from m3p.distributed.preemption import StopRequest
from m3p.runs.callback_state import encode_state, read_state
from m3p.utils.errors import UserError
from tests.extending import added_settings
from tests.support import assert_identical, contents, metrics, saved_steps, train

SEEN = []


def callback(target, **options):
    return {f"+trainer.callbacks.it.{key}": value for key, value in {"_target_": target, **options}.items()}


class Recorder(Callback):
    def __init__(self, stop_in=None):
        self.total, self.stop_in = torch.zeros(()), stop_in

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        SEEN.append(("batch", trainer.global_step, index))
        self.total += 1
        module.log("micro_steps", self.total)
        trainer.should_stop |= index == self.stop_in

    def on_validation_end(self, trainer, module):
        SEEN.append(("validation", trainer.global_step, trainer.callback_metrics["val/loss"].item()))

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["note"] = ("saved at", checkpoint["global_step"])

    def on_load_checkpoint(self, trainer, module, checkpoint):
        SEEN.append(("loaded", *checkpoint["note"]))


class Unsaveable(Callback):
    def state_dict(self):
        return {"place": Path()}


def interrupted(data, run, changes, times=1):
    """Each interruption comes after one more step."""
    (stop := StopRequest()).signal = signal.SIGUSR1
    for _ in range(times):
        train(data, run, changes, stop)


@pytest.fixture(autouse=True)
def _forget():
    SEEN.clear()


def test_steps_hooks_and_state_carry_across_a_resume(data, tmp_path):
    changes = callback(f"{__name__}.Recorder") | {"batch.per_device": 6}
    train(data, tmp_path, changes | {"trainer.max_steps": 4})
    train(data, tmp_path, changes)
    lines = metrics(tmp_path)
    assert [each[1:] for each in SEEN if each[0] == "batch"] == [((n + 1) // 2, n) for n in range(20)]
    validations = [(line["step"], line["val/loss"]) for line in lines if "val/loss" in line]
    assert [each[1:] for each in SEEN if each[0] == "validation"] == validations
    assert [step for step, _ in validations] == [1, 4, 8, 10]
    assert [each for each in SEEN if each[0] == "loaded"] == [("loaded", "saved at", 4)]
    assert [line["micro_steps"] for line in lines] == list(range(2, 22, 2))


def test_a_stop_in_the_middle_of_a_step_waits_for_its_end(data, tmp_path):
    ending = train(data, tmp_path, callback(f"{__name__}.Recorder", stop_in=4) | {"batch.per_device": 6})
    assert (ending.step, ending.stopped_by, saved_steps(tmp_path)) == (3, None, [3])


def test_early_stopping_counts_its_patience_across_resumes_and_the_run_stays_finished(data, tmp_path):
    changes = added_settings(data)[2] | {"+trainer.callbacks.stop.min_delta": 100, "validation.every_steps": 2}
    assert train(data, tmp_path / "whole", changes).step == 4  # the best at step 1, then two without a gain
    interrupted(data, tmp_path / "parts", changes, times=3)
    assert train(data, tmp_path / "parts", changes).step == 4
    assert_identical(tmp_path / "parts", tmp_path / "whole")

    before = contents(tmp_path / "parts")
    assert train(data, tmp_path / "parts", changes).step == 4
    assert contents(tmp_path / "parts") == before
    assert train(data, tmp_path / "parts").step == 10


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("zero2", marks=pytest.mark.cluster)])
def test_the_learning_rate_monitor_logs_each_steps_own_rate_across_a_resume(data, tmp_path, strategy):
    changes = callback("pytorch_lightning.callbacks.LearningRateMonitor", logging_interval="step")
    changes |= {"trainer.log_every_n_steps": 3, "strategy": strategy}
    interrupted(data, tmp_path, changes, times=2)
    train(data, tmp_path, changes)
    lines, board = metrics(tmp_path), EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [line["step"] for line in lines] == [1, 3, 4, 6, 8, 9, 10]
    (name,) = [name for name in lines[0] if name.endswith("/pg1")]
    assert [line[name] for line in lines] == [line["lr"] for line in lines]
    assert [each.step for each in board.Scalars(name)] == [line["step"] for line in lines]


def test_wandb_continues_the_same_run(data, tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    run = tmp_path / "run"
    interrupted(data, run, {"logger": "wandb"})
    train(data, run, {"logger": "wandb"})

    files, logged = sorted(run.glob("wandb/offline-run-*/*.wandb")), []
    assert {file.name for file in files} == {f"run-{(run / 'wandb/run-id').read_text()}.wandb"}
    for record in (Record.FromString(each) for file in files for each in leveldb_records(file.read_bytes())):
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        logged += [(row["trainer/global_step"], row["loss"])] if "loss" in row else []
    assert logged == [(line["step"], line["loss"]) for line in metrics(run)]


def leveldb_records(content, block=32768, header=7):
    """W&B's offline file is a LevelDB log after a header of its own."""
    at, record = header, b""
    while at + header <= len(content):
        if block - at % block < header:
            at += block - at % block
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + header : at + header + size], at + header + size
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""


def test_mlflow_continues_the_same_run(data, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"})
    from mlflow import MlflowClient

    interrupted(data, tmp_path, {"logger": "mlflow"})
    train(data, tmp_path, {"logger": "mlflow", "optim.lr": 1e-3})
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("m3p").experiment_id])
    assert (run.info.status, run.data.params["batch.pairs"]) == ("FINISHED", "12")
    logged = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss"))
    assert logged == [(line["step"], line["loss"]) for line in metrics(tmp_path)]


def test_the_profiler_writes_a_trace_of_training_steps_and_changes_nothing(data, plain_run, tmp_path):
    train(data, tmp_path, {"trainer.profiler": "pytorch"})
    traces = [json.loads(path.read_text())["traceEvents"] for path in tmp_path.glob("profile/*.pt.trace.json")]
    assert any("AddmmBackward" in event["name"] for events in traces for event in events)
    assert_identical(tmp_path, plain_run)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (callback(f"{__name__}.Unsaveable"), r"\['Unsaveable'\]\['place'\] is a PosixPath, which cannot be saved"),
        (callback("pytorch_lightning.callbacks.ModelCheckpoint"), r"Use checkpoint\.\*"),
        (callback("pytorch_lightning.callbacks.EarlyStopping"), "missing a required argument: 'monitor'"),
        (callback("pytorch_lightning.callbacks.EarlyStopping", monitor="loss", mode="up"), "mode"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_the_first_step(data, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(data, tmp_path, changes)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_state_comes_back_with_its_types_and_is_a_copy(tmp_path):
    plain = {1: (2.5, None), ("a", 2): [float("inf"), {"x"}], "tensor": "only a key"}
    weights, array = torch.arange(6.0).view(2, 3).T.bfloat16(), np.arange(3, dtype=np.int32)
    encoded = encode_state({"plain": plain, "weights": weights, "array": array, "scalar": np.float32(0.5)})
    expected, weights[0], array[0] = weights.clone(), -1, -1
    encoded.write(tmp_path / "state")
    state = read_state(tmp_path / "state")
    assert (state["plain"], state["array"].tolist(), type(state["scalar"])) == (plain, [0, 1, 2], np.float32)
    torch.testing.assert_close(state["weights"], expected)
