import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from m3p import Retriever
from m3p.cli.main import run as cli
from m3p.export.native import export_model
from m3p.model.folder import load_model
from m3p.reports.report import Reported, _learning_titles
from m3p.runs.record import RECORD, RunRecord
from m3p.utils.errors import UserError
from tests.extending import MODULES, added_settings, install
from tests.support import (
    assert_close,
    assert_identical,
    experiment_for,
    metrics,
    mixing,
    start_model,
    tensors,
    train,
    tuning,
)

MISTAKES = """
import numpy as np
from torch import nn
from m3p.data.requests import Request
from m3p.objectives.base import Loss, Objective

class Base(Objective):
    stream = "texts"
    def build_head(self, model):
        return nn.Linear(model.config.width, 1)
    def requests(self, sample, context, rng):
        yield Request(context.text(sample.text, sample.language), [0], [1])
    def loss(self, head, hidden, targets, micro_step):
        return head(hidden)[:, 0].square()

class Reduced(Base):
    def loss(self, *arguments):
        return super().loss(*arguments).mean()

class Outside(Base):
    def requests(self, sample, context, rng):
        yield Request(context.text(sample.text, sample.language), [999], [1])

class Floats(Base):
    def requests(self, sample, context, rng):
        yield Request(context.text(sample.text, sample.language), [0], [0.5])

class Statistics(Base):
    def build_head(self, model):
        return nn.BatchNorm1d(model.config.width)

class Scalar(Base):
    def loss(self, *arguments):
        return Loss(values := super().loss(*arguments), {"size": values.mean()})

class Lost(Base):
    stream = "nowhere"

class Unfinished(Objective):
    stream = "texts"
"""


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = install(tmp_path_factory.mktemp("modules"))
    (folder / "mistakes.py").write_text(MISTAKES)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="module")
def extended(data, modules, tmp_path_factory):
    objective, stream, _ = added_settings(data)
    train(data, run := tmp_path_factory.mktemp("extended"), objective | stream)
    return run, objective | stream


def test_the_examples_are_short():
    assert len(MODULES["grounding.py"].splitlines()) < 50
    assert len(MODULES["news.py"].splitlines()) < 40


def test_a_users_objective_and_stream_train_and_are_logged(extended):
    first, *_, last = metrics(extended[0])
    assert all(last[f"val/loss/{name}"] < first[f"val/loss/{name}"] for name in ("grounding", "news_mlm"))
    losses = {name: value for name, value in last.items() if name.startswith("loss/")}
    assert last["loss"] == pytest.approx(sum(losses.values()) - 0.5 * losses["loss/grounding"])
    assert tensors(extended[0])["grounding_head.0.weight"].shape == (64, 24)
    run = Reported(extended[0], "", RunRecord.read(extended[0] / RECORD), [])
    assert _learning_titles([run])["loss/news_mlm"] == "News MLM loss"


def test_they_accumulate_and_resume_as_ours_do_in_any_order_of_the_settings(data, extended, tmp_path):
    run, changes = extended
    train(data, tmp_path / "accumulated", changes | {"batch.per_device": 1})  # some micro-batches have no news
    assert_close(tmp_path / "accumulated", run)
    train(data, tmp_path / "parts", changes | {"trainer.max_steps": 4})
    train(data, tmp_path / "parts", dict(reversed(changes.items())))
    assert_identical(tmp_path / "parts", run)


def test_their_settings_and_data_define_the_experiment(data, extended, tmp_path):
    run, changes = shutil.copytree(extended[0], tmp_path / "run"), extended[1] | {"trainer.max_steps": 11}
    with pytest.raises(UserError, match=r"objectives\.grounding\.hidden_width: was 64, is now 32"):
        train(data, run, changes | {"+objectives.grounding.hidden_width": 32})
    changes["+streams.news.path"] = shutil.copy(changes["+streams.news.path"], tmp_path)
    train(data, tmp_path / "own", changes | {"trainer.max_steps": 1})
    (tmp_path / "de.txt").write_text("anders\n" * 20)
    with pytest.raises(UserError, match="the data's news: was"):
        train(data, tmp_path / "own", changes)


def test_the_model_loads_without_importing_them_and_keeps_their_head(data, extended, tmp_path, monkeypatch):
    run, _ = extended
    export_model(run, tmp_path / "model")
    stored = load_file(tmp_path / "model" / "model.safetensors")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "grounding", None)
        patch.setitem(sys.modules, "news", None)
        Retriever.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "again")
        cli(["report", str(run), "--out", str(tmp_path / "report.html"), "--max-images", "4"])
    torch.testing.assert_close(dict(load_model(tmp_path / "again")[0].named_parameters()), stored, rtol=0, atol=0)
    assert "Grounding loss" in (tmp_path / "report.html").read_text()

    model, _ = start_model(data, tuning(tmp_path / "again") | added_settings(data)[0], "finetune")
    assert torch.equal(model.grounding_head[2].weight, stored["grounding_head.2.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_target_": "absent.Thing"}, "cannot be imported: No module named 'absent'"),
        ({"_target_": "json.JSONDecoder"}, "is not a subclass of Objective"),
        ({"weight": 2}, "There is no objective mine"),
        ({"_target_": "mistakes.Unfinished"}, "does not define loss, requests"),
        ({"_target_": "mistakes.Base", "margin": 1}, "objectives.mine.margin: there is no such key"),
        ({"_target_": "grounding.Grounding", "hidden_width": "wide"}, "objectives.mine.hidden_width='wide'"),
        ({"_target_": "mistakes.Lost"}, "There is no stream nowhere"),
        ({"_target_": "mistakes.Reduced"}, "must have one value for each of its 6 targets"),
        ({"_target_": "mistakes.Outside"}, "mine asks for a position outside its view"),
        ({"_target_": "mistakes.Scalar"}, "The metric size of mine must be a tensor of its sum and its count"),
        ({"_target_": "mistakes.Floats"}, "do not fit its target_dtype"),
        ({"_target_": "mistakes.Statistics"}, "has the buffer"),
    ],
)
def test_a_mistake_in_an_objective_is_named(data, modules, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(data, tmp_path, {f"+objectives.mine.{key}": value for key, value in changes.items()})


def test_a_stream_needs_its_batch_size_and_its_own_settings(data, modules, tmp_path):
    changes = added_settings(data)[1]
    with pytest.raises(UserError, match=r"with \+batch.news=N"):
        train(data, tmp_path, {key: value for key, value in changes.items() if key != "+batch.news"})
    with pytest.raises(UserError, match=r"streams\.news does not fit News: .*'colour'"):
        train(data, tmp_path, changes | {"+streams.news.colour": "red"})


def test_a_classes_defaults_are_recorded_and_two_of_a_kind_keep_their_metrics_apart(
    data, modules, tmp_path, monkeypatch
):
    import grounding

    changes = {f"+objectives.{name}._target_": "grounding.Grounding" for name in ("one", "two")}
    train(data, tmp_path, changes | {"trainer.max_steps": 1})
    train(data, tmp_path, changes | {"trainer.max_steps": 2, "+objectives.one.hidden_width": 256})
    assert metrics(tmp_path)[-1]["one/distance"] != metrics(tmp_path)[-1]["two/distance"]

    class Longer(grounding.Grounding):
        added_later: float = 0.5

    class Edited(grounding.Grounding):
        hidden_width: int = 8

    monkeypatch.setattr(grounding, "Grounding", Longer)
    assert train(data, tmp_path, changes | {"trainer.max_steps": 3}).step == 3
    monkeypatch.setattr(grounding, "Grounding", Edited)
    with pytest.raises(UserError, match=r"objectives\.two\.hidden_width: was 256, is now 8"):
        train(data, tmp_path, changes)


def test_a_users_stream_says_that_it_reads_one_source_unless_it_asks_for_all(data, other_data, modules, monkeypatch):
    import news

    changes = added_settings(data)[1] | mixing({"b": data, "a": other_data}, {"a": 1, "b": 3})
    assert experiment_for(None, changes).corpus.summaries()["news"].endswith("built for the source a alone")
    monkeypatch.setattr(news.News, "per_source", True)
    assert (
        experiment_for(None, changes).corpus.summaries()["news"] == "25.0% from a: 86 samples; 75.0% from b: 86 samples"
    )
