import json
import shutil
import sys

import pytest
import torch
import transformers

from m3p.export.native import export_model
from m3p.model.folder import load_model
from m3p.runs.record import find_checkpoint
from m3p.training.plan import BatchPlan
from tests.cluster.helpers import TWO_RANKS, rewound, train_on_ranks
from tests.support import (
    assert_close,
    assert_identical,
    builder_for,
    m3p,
    metrics,
    overrides,
    save_tiny,
    tensors,
    train,
    tuning,
)

pytestmark = pytest.mark.cluster

# So little is masked that there are steps in which one rank has nothing to predict but matches.
SPARSE = {"batch.pairs": 4, "batch.texts": 2, "data.token_mask_rate": 0.03, "data.region_mask_rate": 0.05}


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    train(data, run := tmp_path_factory.mktemp("sparse"), SPARSE)
    return run


def test_the_runs_include_a_step_in_which_only_one_rank_has_nothing_masked(data):
    builder, plan = builder_for(data, SPARSE), BatchPlan({"pairs": 4, "texts": 2}, ranks=2, micro_steps=1)

    def masked(step, rank):
        predictions = builder(plan.positions(step, rank, 0)).targets
        return any(len(predictions[name].rows) for name in ("xmlm", "mc_mlm", "mc_mrm"))

    assert any(masked(step, 0) != masked(step, 1) for step in range(10))


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3"])
def test_two_ranks_match_one_plain_process_and_export(uninterrupted, plain, tmp_path, strategy):
    run = uninterrupted(SPARSE | TWO_RANKS | {"strategy": strategy})
    assert_close(run, plain)
    export_model(run, tmp_path / "model")
    weights, expected = dict(load_model(tmp_path / "model")[0].named_parameters()), tensors(plain)
    torch.testing.assert_close(weights, {name: expected[name] for name in weights}, rtol=0, atol=1e-4)


def test_one_rank_with_accumulation_matches_one_plain_process(data, plain, tmp_path):
    train(data, tmp_path, SPARSE | {"batch.per_device": 2})
    assert_close(tmp_path, plain)


@pytest.mark.parametrize(("before", "after"), [("zero3", "ddp"), ("ddp", "zero2"), ("zero1", "zero3")])
def test_another_strategy_resumes_with_compiling_and_every_saver_on(
    uninterrupted, data, plain, tmp_path, before, after
):
    run = rewound(uninterrupted(SPARSE | TWO_RANKS | {"strategy": before}), tmp_path / "run", 5)
    savers = {
        "trainer.compile": True,
        "batch.per_device": 1,
        "trainer.activation_checkpointing": True,
        "trainer.offload_optimizer": after != "ddp",
    }
    assert "from step 5" in m3p("pretrain", *overrides(data, run, SPARSE | TWO_RANKS | savers | {"strategy": after}))
    assert_close(run, plain)


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_another_number_of_ranks_resumes(uninterrupted, data, plain, tmp_path, strategy, before, after):
    changes = SPARSE | {"strategy": strategy}
    run = rewound(uninterrupted(changes | {"trainer.devices": before}), tmp_path / "run", 5)
    train_on_ranks(data, run, changes | {"trainer.devices": after})
    starts = json.loads((run / "run.json").read_text())["starts"]
    assert [(start["from_step"], start["ranks"]) for start in starts] == [(0, before), (5, after)]
    assert_close(run, plain)


@pytest.mark.parametrize(("strategy", "precision"), [("zero2", "fp16"), ("zero3", "bf16")])
def test_half_precision_resumes_exactly_and_keeps_fp32_weights(data, tmp_path, strategy, precision):
    source = save_tiny(data, tmp_path / "bert", transformers.BertForMaskedLM)
    changes = {"model.init": source, "model.width": "null", "model.heads": "null", "model.freeze_words": True}
    train(data, tmp_path / "fp32", changes)
    changes |= TWO_RANKS | {"strategy": strategy, "trainer.precision": precision}
    m3p("pretrain", *overrides(data, tmp_path / "whole", changes))
    m3p("pretrain", *overrides(data, rewound(tmp_path / "whole", tmp_path / "resumed", 5), changes))

    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    half, full = (metrics(tmp_path / name) for name in ("whole", "fp32"))
    assert 0 < abs(half[0]["loss"] - full[0]["loss"]) < 0.02 * full[0]["loss"]
    assert half[-1]["val/loss"] < half[0]["val/loss"]
    assert precision == "bf16" or half[4]["loss_scale"] < 2**16
    words = "embeddings.text.words.weight"
    assert torch.equal(tensors(tmp_path / "whole")[words], tensors(tmp_path / "fp32")[words])


@pytest.mark.parametrize("fusion", ["joint", "concat"])
def test_fine_tuning_under_zero_3_matches_one_plain_process_and_its_export_scores_as_it_did(
    data, exported, tmp_path, fusion
):
    changes = tuning(exported) | {"model.fusion": fusion, "validation.recall.languages": "[en,de]"}
    train(data, tmp_path / "plain", changes, verb="finetune")
    changes |= {"batch.per_device": 3}
    m3p("finetune", *overrides(data, tmp_path / "zero", changes | TWO_RANKS | {"strategy": "zero3"}))
    assert_close(tmp_path / "zero", tmp_path / "plain")
    step = export_model(tmp_path / "zero", tmp_path / "model").origin().step
    assert step == find_checkpoint(tmp_path / "plain", None).step

    logged = metrics(tmp_path / "zero")[step - 1]
    shutil.rmtree(tmp_path / "zero")
    moved, offline = (tmp_path / "model").rename(tmp_path / "moved"), {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    m3p("evaluate", moved, data, "--split", "val", "--json", "val.json", env=offline, cwd=tmp_path)
    found = json.loads((tmp_path / "val.json").read_text())["languages"]
    assert all(found[code]["mean_recall"] == logged[f"val/mean_recall/{code}"] for code in ("en", "de"))


def test_torchrun_trains_and_evaluates(uninterrupted, data, exported, tmp_path):
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "m3p",
    )
    m3p("pretrain", *overrides(data, tmp_path / "run", SPARSE | TWO_RANKS), program=torchrun)
    assert_identical(tmp_path / "run", uninterrupted(SPARSE | TWO_RANKS | {"strategy": "ddp"}))

    m3p("evaluate", exported, data, "--json", tmp_path / "two.json", program=torchrun)
    m3p("evaluate", exported, data, "--json", tmp_path / "one.json", env={"OMP_NUM_THREADS": "1"})
    assert (tmp_path / "two.json").read_text() == (tmp_path / "one.json").read_text()
