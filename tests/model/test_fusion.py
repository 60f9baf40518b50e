import signal

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from m3p.data.packing import RegionTable, View, pack
from m3p.distributed.preemption import StopRequest
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.model.config import Concat
from m3p.model.folder import load_model
from m3p.model.fusion import fuse, pool
from m3p.retrieval.ranking import Ranking
from m3p.runs.record import find_checkpoint
from m3p.utils.errors import UserError
from tests.reference import embed_plainly, encode_plainly, unpack
from tests.support import (
    ALONE,
    assert_close,
    assert_identical,
    batch_of,
    metrics,
    start_model,
    train,
    tuning,
)

CONCAT = {"model.fusion": "concat"}


def test_any_number_of_parts_are_normalised_weighted_and_joined():
    parts = [torch.tensor([[3.0, 4]]), torch.tensor([[-7.0]]), torch.tensor([[0.0, 0, 0]])]
    assert fuse(parts, [0.5, 0.3, 0.2])[0].tolist() == pytest.approx([0.3, 0.4, -0.3, 0, 0, 0])


@pytest.mark.parametrize("weights", [[0.5, 0.6], [1.5, -0.5], [1]])
def test_weights_must_be_shares_of_the_whole(weights):
    with pytest.raises(ValueError):
        fuse([torch.ones(2), torch.ones(2)], weights)


@pytest.mark.parametrize(("how", "expected"), [("mean", [[5, -6], [2, -3]]), ("max", [[5, -6], [3, -2]])])
def test_pooling(how, expected):
    assert pool(torch.tensor([[1.0, -2], [5, -6], [3, -4]]), torch.tensor([1, 0, 1]), 2, how).tolist() == expected


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_a_pair_scores_as_its_text_encoded_alone_beside_its_pooled_regions(data, pooling):
    model, builder = start_model(data, CONCAT | {"model.concat_alpha": 0.7, "model.concat_pooling": pooling})
    batch = batch_of(builder, range(12), range(6))
    rows, by_start = batch.targets["mc_vlm"].rows, {shown.start: shown for shown in unpack(batch.sequences)}

    expected, head = [], model.match_head
    for shown in (by_start[row] for row in rows.tolist()):
        text, _, regions = embed_plainly(model, shown).split([len(shown.tokens), 1, len(shown.boxes)])
        text = model.concatenation.text(encode_plainly(model, [text]).mean(0))
        regions = model.concatenation.regions(regions.mean(0) if pooling == "mean" else regions.amax(0))
        fused = torch.cat([0.7 * text / text.norm(), 0.3 * regions / regions.norm()]) * 24**0.5
        expected.append(F.linear(F.gelu(head.hidden(fused)), head.logit.weight, head.logit.bias))
    both = head(model(batch.sequences, rows)), torch.cat(expected)
    torch.testing.assert_close(*both)
    weights = [*model.concatenation.parameters(), model.encoder.layers[0].qkv.weight]
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), weights) for each in both))


def test_the_head_learns_which_halves_belong_together(data):
    """No sum of a caption's score and an image's can put both true pairs above both crossed ones."""
    model, builder = start_model(data, CONCAT)
    views = [View(np.array([0, 9 + text, 2]), 0, image) for text in range(2) for image in range(2)]
    packed, labels = (
        pack(views, RegionTable.of({n: builder.regions[n] for n in range(2)})),
        torch.tensor([1.0, 0, 0, 1]),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(100):
        logits = model.match_head(model(packed.sequences, torch.from_numpy(packed.starts)))
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
    assert (logits.sigmoid() - labels).abs().max() < 0.1


def test_it_trains_accumulates_resumes_exports_evaluates_and_is_inherited(data, tmp_path):
    changes = CONCAT | {"model.concat_pooling": "max"}
    train(data, tmp_path / "whole", changes)
    train(data, tmp_path / "passes", changes | {"batch.per_device": 5})
    assert_close(tmp_path / "passes", tmp_path / "whole")
    (stop := StopRequest()).signal = signal.SIGTERM
    train(data, tmp_path / "parts", changes, stop)
    train(data, tmp_path / "parts", changes)
    assert_identical(tmp_path / "parts", tmp_path / "whole")
    trained = {key for key in metrics(tmp_path / "whole")[-1] if key.startswith("loss/")}
    assert trained == {"loss/xmlm", "loss/mc_vlm", "loss/contrastive"}

    export_model(tmp_path / "whole", tmp_path / "model")
    for scoring in ("rerank", "exhaustive"):
        assert Evaluation(tmp_path / "model", data, ranking=Ranking(scoring)).run(ALONE).languages["de"].images == 19
    train(data, tmp_path / "tuning", tuning(tmp_path / "model"), verb="finetune")
    assert load_model(find_checkpoint(tmp_path / "tuning", None).folder)[0].config.concat == Concat(0.5, "max")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (CONCAT | {"objectives.mc_mrm.enabled": True}, "objectives.mc_mrm.enabled=false"),
        (CONCAT | {"objectives.mc_vlm.enabled": False}, "objectives.mc_vlm.enabled=true"),
        ({"model.concat_alpha": 0.3}, "need model.fusion=concat"),
    ],
)
def test_settings_that_make_no_sense_together_are_refused(data, changes, message):
    with pytest.raises(UserError, match=message):
        start_model(data, changes)
