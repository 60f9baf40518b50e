"""Parallel text, the direct image embedding, mixed runs, and recall on other data sets during training."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from m3p.cli.main import run as cli
from m3p.data.packing import RegionTable, View, pack
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.model.folder import load_model
from m3p.retrieval.scoring import Scorer
from m3p.runs.record import find_checkpoint
from m3p.training.initial import build_model
from m3p.utils.errors import UserError
from tests.data.test_batches import questions
from tests.model.test_network import gradients, tuned_losses
from tests.reference import padded_losses
from tests.support import (
    ALONE,
    PARALLEL,
    assert_close,
    assert_identical,
    batch_of,
    builder_for,
    metrics,
    mixing,
    start_model,
    tensors,
    train,
    tuning,
)

ENCODER, EXTRA = {"model.image_embedding": "encoder"}, {"objectives.contrastive.extra_images": 9}
PENALTY = "objectives.contrastive.self_normalisation"


@pytest.mark.parametrize(
    ("changes", "detector"), [(ENCODER, "shapes"), (EXTRA, "shapes"), (EXTRA | {PENALTY: 0.5}, "grid")]
)
def test_the_new_losses_and_their_gradients_match_the_padded_reference(translated, changes, detector):
    model, builder = start_model(translated, PARALLEL | changes)
    model = build_model(
        replace(model.config, extractor=replace(model.config.extractor, detector=detector)), builder.objectives
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    batch = batch_of(builder, range(12), range(6), range(120))
    assert max(Counter(each.texts[0] for each in batch.samples["parallel"].items).values()) > 1  # in both languages
    expected = padded_losses(model, batch, changes.get(PENALTY, 0))
    losses = {name: each.mean() for name, each in tuned_losses(model, builder, batch).losses.items()}
    assert {"tlm", "translation_contrastive"} < losses.keys()
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(gradients(model, losses), gradients(model, expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("limit", [128, 21])
def test_tlm_shows_both_sentences_with_their_own_languages_in_either_order(translated, limit):
    builder = builder_for(translated, PARALLEL | {"data.max_text_tokens": limit})
    tokenizer, languages, firsts = builder.encoding.tokenizer, builder.encoding.languages, set()
    for shown, place, target, pair in questions(batch_of(builder, parallel=range(40)), "tlm"):
        codes = [languages[number] for number in shown.languages]
        sides = [
            tokenizer.encode(pair.texts[pair.languages.index(code)], 999)[1:-1].tolist()
            for code in dict.fromkeys(codes)
        ]
        first = codes.count(codes[0]) - 2
        whole = [tokenizer.start, *sides[0][:first], tokenizer.end, *sides[1][: len(codes) - first - 3], tokenizer.end]
        assert len(codes) == len(whole) == min(limit, 3 + sum(map(len, sides)))
        assert whole[place] == target not in (tokenizer.start, tokenizer.end)
        assert min(first, len(codes) - first - 3) >= min(9, *map(len, sides))
        assert np.mean(shown.tokens.numpy() == whole) > 0.5
        firsts.add(codes[0])
    assert firsts == {"en", "de", "ru"}


def test_language_pairs_are_smoothed_and_can_be_chosen(translated):
    stream = builder_for(translated, PARALLEL).streams["parallel"]
    found = Counter(stream[position].languages for position in range(2000))
    assert found["en", "de"] / found["en", "ru"] == pytest.approx(3**0.3, abs=0.03)
    stream = builder_for(translated, PARALLEL | {"data.parallel_languages": "[English,ru]"}).streams["parallel"]
    assert stream.summary().endswith("pairs in en-ru (left out: en-de)")
    with pytest.raises(UserError, match="both its languages"):
        builder_for(translated, PARALLEL | {"data.parallel_languages": "[de,ru]"})


@pytest.mark.parametrize(
    ("changes", "anchors"),
    [
        ({}, {("en", "de"): [True, False], ("en", "ru"): [True, False]}),
        ({"data.caption_languages": "[de,ru]"}, {("en", "de"): [False, True], ("en", "ru"): [False, True]}),
        ({"data.caption_languages": "[en,de]"}, {("en", "de"): [False, False], ("en", "ru"): [True, False]}),
        (
            {"objectives.translation_contrastive.anchored": False},
            {("en", "de"): [False, False], ("en", "ru"): [False, False]},
        ),
    ],
)
def test_a_side_is_fixed_if_only_its_language_is_paired_with_images(translated, changes, anchors):
    changes |= PARALLEL | {
        f"objectives.{name}.enabled": False for name in ("mc_mlm", "mc_mrm", "mc_vlm", "contrastive")
    }
    batch = batch_of(builder_for(translated, changes), parallel=range(10))
    found = zip(batch.samples["parallel"].items, batch.targets["translation_contrastive"].values.tolist(), strict=True)
    assert {pair.languages: fixed for pair, fixed in found} == anchors


DISTIL = {"objectives.translation_distillation.enabled": True, "batch.parallel": 7}


@pytest.mark.parametrize("per_device", [12, 5])
def test_distillation_moves_only_a_translation_towards_its_original(translated, tmp_path, per_device):
    changes = DISTIL | {"batch.per_device": per_device, "trainer.max_steps": 1}
    model, builder = start_model(translated, changes)
    batch = batch_of(builder, parallel=range(7))

    def embed(text):
        view = View(builder.encoding.tokenizer.encode(text, 64), model.config.languages.index("en"))
        mean = model(pack([view], RegionTable.of({})).sequences).mean(0)
        return torch.nn.functional.normalize(model.embedding_head.captions(mean), dim=0)

    pairs = [dict(zip(each.languages, each.texts, strict=True)) for each in batch.samples["parallel"].items]
    distances = [(embed(pair.pop("en")).detach() - embed(*pair.values())).square().sum() for pair in pairs]
    name = "translation_distillation"
    expected, found = (
        {name: torch.stack(distances).mean()},
        {name: tuned_losses(model, builder, batch).losses[name].mean()},
    )
    torch.testing.assert_close(found, expected)
    ours, theirs = (torch.autograd.grad(each[name], list(model.encoder.parameters())) for each in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    train(translated, tmp_path, changes)
    assert metrics(tmp_path)[0][f"loss/{name}"] == pytest.approx(expected[name].item(), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objectives.contrastive.enabled": False}, "to one point"),
        ({"objectives.translation_distillation.teacher": "de"}, "no side of the parallel text in en-ru"),
    ],
)
def test_distillation_needs_a_contrastive_loss_and_its_teacher(translated, changes, message):
    with pytest.raises(UserError, match=message):
        batch_of(start_model(translated, DISTIL | changes)[1], parallel=range(7))


def test_language_weights_multiply_the_shares(translated, caplog):
    changes = PARALLEL | {"data.language_smoothing": 0, "+data.language_weights": "{en-ru:3,ru-en:9}"}
    pairs = batch_of(builder_for(translated, changes), parallel=range(100)).samples["parallel"].items
    assert Counter(each.languages[1] for each in pairs) == {"de": 25, "ru": 75}
    assert "has ru-en, but the data has only de, en, en-de, en-ru, es, ru" in caplog.text


def test_translations_alone_do_not_leave_a_reranker_with_untrained_image_embeddings(translated):
    with pytest.raises(UserError, match=r"objectives\.contrastive\.enabled=true"):
        start_model(translated, PARALLEL | {"objectives.contrastive.enabled": False})


def test_an_embedding_through_the_encoder_is_what_evaluation_uses_and_is_inherited(translated, tmp_path, fp32):
    train(translated, tmp_path / "run", ENCODER | {"trainer.max_steps": 3})
    export_model(tmp_path / "run", tmp_path / "model")
    model, builder = start_model(translated, tuning(tmp_path / "model"), "finetune")
    images, head = [builder.regions[n] for n in range(5)], load_model(tmp_path / "model")[0].embedding_head
    alone = (pack([View.of_image(0)], RegionTable.of({0: each})).sequences for each in images)
    expected = torch.nn.functional.normalize(head.images(torch.stack([model(each).mean(0) for each in alone])))
    torch.testing.assert_close(Scorer(model.eval(), builder.encoding.tokenizer, ALONE).embed_images(images), expected)
    assert Evaluation(tmp_path / "model", translated).run(ALONE).languages["de"].images == 19


def test_extra_images_are_those_of_the_next_steps_and_need_a_direct_embedding(data):
    builder = start_model(data, EXTRA)[1]
    listed = batch_of(builder, range(3, 5)).targets["contrastive"].values[..., 2]
    assert listed.tolist() == [[builder.streams["pairs"][n + 12 * step].image for step in range(10)] for n in (3, 4)]
    with pytest.raises(UserError, match=r"needs model\.image_embedding=direct"):
        start_model(data, EXTRA | ENCODER)


def test_self_normalisation_spans_the_micro_batches(data, tmp_path):
    for per_device in (12, 5):
        changes = EXTRA | {PENALTY: 2, "batch.per_device": per_device, "trainer.max_steps": 3}
        train(data, tmp_path / str(per_device), changes)
    assert_close(tmp_path / "5", tmp_path / "12")


def test_self_normalisation_leaves_out_a_caption_that_has_no_wrong_image(data):
    plain, penalised = (
        next(each for each in builder_for(data, changes).objectives if each.name == "contrastive")
        for changes in ({}, {PENALTY: 0.5})
    )
    no = -torch.inf
    logits = torch.tensor([[9, no, no], [no, 9, 1], [no, 5, 9]], requires_grad=True)
    for given, added in ((logits, [0, 2, 2]), (logits[:1, :1], [0])):
        losses = penalised.sample_losses(given)
        assert (losses - plain.sample_losses(given)).tolist() == pytest.approx(added)
        assert torch.autograd.grad(losses.sum(), logits)[0].isfinite().all()


def test_the_words_and_the_new_weights_have_their_own_rates_across_a_resume(data, tmp_path):
    train(data, tmp_path / "first", ENCODER | {"trainer.max_steps": 1})
    export_model(tmp_path / "first", exported := tmp_path / "model")
    changes = tuning(exported) | {"model.image_embedding": "direct"}
    changes |= {"optim.word_lr_scale": 8, "optim.new_lr_scale": 3, "optim.weight_decay": 0}
    changes |= {"optim.decay_steps": "null", "validation.recall.enabled": False}
    before = dict(start_model(data, changes, "finetune")[0].named_parameters())
    train(data, tmp_path / "parts", changes | {"trainer.max_steps": 1}, verb="finetune")
    after, rate = tensors(tmp_path / "parts"), metrics(tmp_path / "parts")[0]["lr"]
    names = "embeddings.text.words.weight", "embedding_head.regions.weight", "embedding_head.captions.weight"
    # Adam's first step moves each value that has a gradient by the rate.
    assert [(after[name] - before[name]).abs().max().item() / rate for name in names] == pytest.approx(
        [8, 3, 1], rel=0.01
    )
    for run in ("parts", "whole"):
        train(data, tmp_path / run, changes | {"trainer.max_steps": 4}, verb="finetune")
    assert_identical(tmp_path / "parts", tmp_path / "whole")


@pytest.fixture(scope="module")
def mixed(translated, other_data, tmp_path_factory):
    changes = mixing({"scenes": translated, "more": other_data}, {"scenes": 1, "more": 3}) | PARALLEL | EXTRA
    changes |= {"validation.recall.enabled": True, "trainer.max_steps": 6}
    changes |= {"+validation.recall.sets.watched": f"{{root:{translated},split:test,languages:[de,ru]}}"}
    train(None, run := tmp_path_factory.mktemp("mixed"), changes)
    return run, changes


def test_a_mixed_run_logs_each_sources_share_epochs_and_losses(mixed):
    for line in metrics(mixed[0]):
        assert (line["share/more"], line["share/scenes"], line["share/scenes/texts"]) == (0.75, 0.25, 1)
        assert (line["epochs/more"], line["epochs/scenes"]) == (9 * line["step"] / 30, 3 * line["step"] / 94)
        by_source = 0.75 * line["loss/contrastive/more"] + 0.25 * line["loss/contrastive/scenes"]
        assert by_source == pytest.approx(line["loss/contrastive"])
        assert line["loss/contrastive/more"] != line["loss/contrastive/scenes"]
    assert line["val/loss/tlm/scenes"] == pytest.approx(line["val/loss/tlm"])


def test_it_accumulates_and_resumes_with_a_source_that_has_moved(mixed, other_data, tmp_path):
    run, changes = mixed
    train(None, tmp_path / "accumulated", changes | {"batch.per_device": 5})
    assert_close(tmp_path / "accumulated", run)
    train(None, tmp_path / "parts", changes | {"trainer.max_steps": 4})
    with pytest.raises(UserError, match=r"data\.sources\.more\.weight: was 3\.0, is now 2\.0"):
        train(None, tmp_path / "parts", changes | {"+data.sources.more.weight": 2})
    train(
        None, tmp_path / "parts", changes | {"+data.sources.more.root": shutil.copytree(other_data, tmp_path / "moved")}
    )
    assert_identical(tmp_path / "parts", run)


def test_watched_recall_is_what_evaluate_gives_and_selects_nothing(mixed, translated, other_data, tmp_path):
    run, last = mixed[0], metrics(mixed[0])[-1]
    export_model(run, tmp_path / "model", 6)
    found = Evaluation(tmp_path / "model", translated, languages=["de", "ru"]).run(ALONE).languages
    assert [last[f"val/watched/mean_recall/{code}"] for code in found] == [each.mean_recall for each in found.values()]
    assert last["val/mean_recall"] == pytest.approx((last["val/more/mean_recall"] + last["val/scenes/mean_recall"]) / 2)
    assert Evaluation(tmp_path / "model", other_data).run(ALONE).training_overlap.images == 0

    cli(["report", str(run), "--out", str(tmp_path / "report.html"), "--max-images", "4"])
    assert all(
        title in (tmp_path / "report.html").read_text() for title in ("Mean recall, watched, ru", "Share of more")
    )
    assert "75.0% from more: 30 captions in en" in (tmp_path / "model" / "README.md").read_text()


def test_a_watched_set_may_be_added_later_but_one_that_selects_may_not(data, other_data, plain_run, tmp_path):
    run, watch = shutil.copytree(plain_run, tmp_path / "run"), {"+validation.recall.sets.other.root": other_data}
    selecting = watch | {"+validation.recall.sets.other.selects_best": True}
    with pytest.raises(UserError, match="the data's recall/other: was None"):
        train(data, run, selecting | {"trainer.max_steps": 11})
    train(data, run, watch | {"trainer.max_steps": 11})
    assert "val/other/mean_recall/en" in metrics(run)[-1]
    assert find_checkpoint(run, None).mean_recall() is None

    train(data, tmp_path / "selected", selecting)
    best = max(line.get("val/other/mean_recall", 0) for line in metrics(tmp_path / "selected"))
    assert find_checkpoint(tmp_path / "selected", None).mean_recall() == best


def test_a_watched_set_with_training_photos_is_refused(data, other_data, tmp_path):
    with pytest.raises(UserError, match=r"trains on 2 photos of validation\.recall\.sets\.other, such as was-train-0"):
        train(data, tmp_path, {"+validation.recall.sets.other": f"{{root:{other_data},split:test}}"})
