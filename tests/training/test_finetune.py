import json
import os
import signal
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from m3p.data.storage.dataset import Dataset
from m3p.demo.languages import LANGUAGES
from m3p.distributed.preemption import StopRequest
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.inference.retriever import Retriever
from m3p.ingest.captions import Row, prepare_captions
from m3p.ingest.muse import prepare_dictionary
from m3p.objectives.mc_vlm import MCVLM
from m3p.retrieval.ranking import Ranking
from m3p.retrieval.scoring import Scorer
from m3p.runs.record import find_checkpoint
from m3p.training.callbacks.recall import MATCH_WEIGHT, MEAN_RECALL, RecallEvaluator, best_blend
from m3p.utils.errors import UserError
from tests.support import (
    ALONE,
    assert_identical,
    batch_of,
    metrics,
    save_tiny,
    saved_steps,
    start_model,
    tensors,
    train,
    tuning,
)


def start(verb, data, changes):
    return start_model(data, changes, verb)


@pytest.fixture(scope="module")
def bilingual(data, tmp_path_factory):
    """The test scenes to train on: all in German, and four in Russian too."""
    source, root = Dataset(data), tmp_path_factory.mktemp("bilingual")
    rows = [
        Row(source.regions.name(image), text, language, "train" if split == "test" else split)
        for split in ("test", "val")
        for language, count in (("de", None), ("ru", 4))
        for image, text in list(source.captions(split, language))[:count]
    ]
    prepare_captions(rows, data / "regions", root)
    prepare_dictionary(data.parent / "sources/dictionaries/en-de.txt", root)
    return root


def test_it_starts_from_every_weight_of_the_model(data, exported):
    weights, before = (
        dict(start("finetune", data, tuning(exported))[0].named_parameters()),
        load_file(exported / "model.safetensors"),
    )
    assert {name.partition(".")[0] for name in before.keys() - weights.keys()} == {"word_head", "region_head"}
    torch.testing.assert_close(weights, {name: before[name] for name in weights}, rtol=0, atol=0)


def test_pretraining_goes_on_with_more_languages_and_names_what_is_new(data, tmp_path, caplog):
    train(data, tmp_path / "run", {"data.text_languages": "[ru]", "objectives.mc_mrm.enabled": False})
    export_model(tmp_path / "run", tmp_path / "model")
    caplog.set_level("INFO", "m3p")
    model, _ = start("pretrain", data, tuning(tmp_path / "model"))
    assert model.config.languages == ["en", "ru", "de", "es"]
    assert model.embeddings.text.languages.weight.any(1).tolist() == [True, True, False, False]
    assert "so new: region_head." in caplog.text


def test_the_last_step_blends_all_but_the_words_and_new_weights_with_init(data, tmp_path):
    init = save_tiny(data, tmp_path / "bert", transformers.BertModel)
    changes = tuning(init) | {"trainer.max_steps": 3, "batch.per_device": 5, "validation.every_steps": 2}
    train(data, tmp_path / "plain", changes, verb="finetune")
    train(data, tmp_path / "blended", changes | {"optim.blend_with_init": 0.25}, verb="finetune")
    plain, blended = tensors(tmp_path / "plain"), tensors(tmp_path / "blended")
    name, source = "encoder.layers.0.expand.weight", transformers.BertModel.from_pretrained(init)
    expected = 0.75 * plain[name] + 0.25 * source.encoder.layer[0].intermediate.dense.weight
    torch.testing.assert_close(blended[name], expected, rtol=0, atol=1e-6)
    assert (plain[name] - expected).abs().max() > 1e-4
    for name in ("embeddings.text.words.weight", "embedding_head.regions.weight"):
        assert torch.equal(blended[name], plain[name])
    (*same, last), (*before, unblended) = metrics(tmp_path / "blended"), metrics(tmp_path / "plain")
    assert same == before and last["loss"] == unblended["loss"] and last["val/loss"] != unblended["val/loss"]
    with pytest.raises(UserError, match="strategy=ddp"):
        train(data, tmp_path / "zero", changes | {"optim.blend_with_init": 0.25, "strategy": "zero2"}, verb="finetune")


def test_a_model_of_other_regions_is_refused(data, plain_run, tmp_path):
    export_model(plain_run, tmp_path / "model")
    config = tmp_path / "model" / "config.json"
    config.write_text(config.read_text().replace('"shapes"', '"detr"'))
    with pytest.raises(UserError, match=r"from detr.*from shapes"):
        start("finetune", data, tuning(config.parent))


def test_languages_are_mixed_and_a_dictionary_is_read_backwards(bilingual, exported):
    changes = {"data.caption_languages": "[ru,de]", "data.switching.alpha": 1, "data.switching.beta": 1}
    model, builder = start("finetune", bilingual, tuning(exported) | changes)
    pairs = [builder.streams["pairs"][position] for position in range(1000)]
    assert Counter(pair.language for pair in pairs)["de"] == pytest.approx(1000 / (1 + (4 / 19) ** 0.3), abs=2)
    assert all(pair.text == pair.original for pair in pairs if pair.language == "ru")
    words = {word for pair in pairs if pair.language == "de" for word in pair.text.lower().replace(",", "").split()}
    assert words == {*LANGUAGES["en"].words, "and"}
    assert set(batch_of(builder, range(8), range(0)).sequences.languages.tolist()) == {
        model.config.languages.index("en")
    }


def test_validation_recall_is_what_the_export_scores(bilingual, exported, tmp_path):
    changes = tuning(exported) | {"data.caption_languages": "[de,ru]"}
    train(bilingual, tmp_path / "run", changes, verb="finetune")
    best = max((line for line in metrics(tmp_path / "run") if MEAN_RECALL in line), key=lambda line: line[MEAN_RECALL])
    export_model(tmp_path / "run", tmp_path / "model")
    found = Evaluation(tmp_path / "model", bilingual, "val").run(ALONE).languages
    assert [best[f"{MEAN_RECALL}/{code}"] for code in found] == [each.mean_recall for each in found.values()]
    assert best[MEAN_RECALL] == pytest.approx((found["de"].mean_recall + found["ru"].mean_recall) / 2)


def test_the_blend_is_the_best_on_val_and_is_what_evaluation_and_search_then_use(data, exported, tmp_path):
    train(data, tmp_path / "run", tuning(exported), verb="finetune")
    weights, chosen = [0, 0.1, 0.25, 0.5, 1, 2, 4, 8], []
    for step in saved_steps(tmp_path / "run"):
        (line,) = (line for line in metrics(tmp_path / "run") if line["step"] == step)
        if MEAN_RECALL not in line:
            continue
        export_model(tmp_path / "run", model := tmp_path / f"model-{step}", step)
        rankings = [Ranking(), *(Ranking("rerank", match_weight=weight) for weight in weights)]
        default, *recalls = (
            Evaluation(model, data, "val", ["en"], ranking=each).run(ALONE).languages["en"].mean_recall
            for each in rankings
        )
        assert default == line[MEAN_RECALL] == max(recalls)
        retriever = Retriever.from_pretrained(model)
        assert retriever.config.match_weight == line[MATCH_WEIGHT] == weights[recalls.index(default)]
        assert retriever.matches == (line[MATCH_WEIGHT] > 0)
        chosen.append(line[MATCH_WEIGHT])
    assert max(chosen) > 0


def test_a_blend_that_costs_any_language_is_passed_over_and_a_tie_takes_the_smaller():
    assert best_blend([np.array([[50, 52, 52, 70], [40, 40, 40, 39]])]) == 1
    assert best_blend([np.array([[50, 60, 55]]), np.array([[40, 39, 41]])]) == 2
    assert best_blend([np.array([[50, 49, 48]])]) == 0


def test_a_model_whose_blend_was_never_chosen_does_not_rerank_by_default(data, plain_run, tmp_path):
    export_model(plain_run, tmp_path / "model")
    assert Evaluation(tmp_path / "model", data).run(ALONE).protocol.startswith("the embeddings alone")


def test_the_best_model_outlives_pruning_and_resuming(data, exported, tmp_path, monkeypatch, caplog):
    recalls, stop = [10, 30, 70, 50, 70, 20, 60, 40, 10, 30], StopRequest()

    def recall(validation, module):
        stop.signal = signal.SIGUSR1 if module.global_step == 6 else None
        return {MEAN_RECALL: recalls[module.global_step - 1]}

    monkeypatch.setattr(RecallEvaluator, "measure", recall)
    changes = tuning(exported) | {"validation.every_steps": 1, "checkpoint.keep": 1, "checkpoint.every_steps": 100}
    train(data, tmp_path, changes, stop, "finetune")
    assert saved_steps(tmp_path) == [3, 6]
    train(data, tmp_path, changes, verb="finetune")
    assert (saved_steps(tmp_path), find_checkpoint(tmp_path, None).step) == ([3, 10], 3)

    os.truncate(tmp_path / "checkpoints/step-00000003/model.safetensors", 9)
    assert find_checkpoint(tmp_path, None).step == 10
    assert "step 3 is damaged" in caplog.text


def test_it_resumes_exactly_and_its_rate_falls_linearly(data, exported, tmp_path):
    changes, stop = tuning(exported) | {"model.dropout": 0.1, "batch.per_device": 5}, StopRequest()
    train(data, tmp_path / "whole", changes, verb="finetune")
    stop.signal = signal.SIGTERM
    for request in (stop, stop, stop, None):
        train(data, tmp_path / "parts", changes, request, "finetune")
    assert len(json.loads((tmp_path / "parts/run.json").read_text())["starts"]) == 4
    assert_identical(tmp_path / "parts", tmp_path / "whole")
    rates = [line["lr"] / 1e-3 for line in metrics(tmp_path / "whole")]
    assert rates == pytest.approx([1 / 3, 2 / 3, *(n / 8 for n in range(8, 0, -1))])


def test_hard_negatives_are_chosen_by_the_models_own_embeddings_of_the_whole_step(
    data, exported, tmp_path, monkeypatch, fp32
):
    given, choose = [], MCVLM.with_hard_negatives
    monkeypatch.setattr(MCVLM, "with_hard_negatives", lambda self, batch, s: given.append(s) or choose(self, batch, s))
    changes = tuning(exported) | {"optim.lr": 1e-12, "batch.per_device": 6, "trainer.max_steps": 3}
    losses = []
    for share in (0, 1):
        train(data, tmp_path / str(share), changes | {"data.hard_negatives.share": share}, verb="finetune")
        losses.append([line["loss/mc_vlm"] for line in metrics(tmp_path / str(share))])
    assert [abs(random - hard) > 1e-6 for random, hard in zip(*losses, strict=True)] == [False, False, True]

    model, builder = start("finetune", data, changes)
    pairs, scorer = (
        batch_of(builder, range(24, 36), range(0)).samples["pairs"].items,
        Scorer(model, builder.encoding.tokenizer, ALONE),
    )
    captions, images = [pair.text for pair in pairs], [builder.regions[pair.image] for pair in pairs]
    expected = Ranking("embeddings").score(scorer, captions, images, "").similarity
    np.testing.assert_allclose(given, [expected, expected], atol=1e-4)
