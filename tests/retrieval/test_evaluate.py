import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers

from m3p.data.packing import RegionTable, View, pack
from m3p.data.storage.dataset import Dataset
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.ingest.captions import Row, prepare_captions
from m3p.model.folder import load_model
from m3p.retrieval.ranking import Ranking
from m3p.retrieval.recall import Hits
from m3p.retrieval.scoring import Scorer
from m3p.utils.errors import UserError
from tests.support import ALONE, SCENES, train


@pytest.fixture(scope="module")
def one_by_one(exported, data):
    """Captions, images, and the similarity and match logit of each pair, computed a sequence at a time."""
    model, tokenizer = load_model(exported)
    dataset = Dataset(data)
    captions = [caption.text for caption in dataset.captions("test", "de")]
    captions.append(captions[0])
    images = [dataset.regions[number] for number in range(18)]
    texts = [View(tokenizer.encode(each, 64), model.config.languages.index("en")) for each in captions]
    gallery, head = RegionTable.of(dict(enumerate(images))), model.eval().embedding_head

    def states(view):
        return model(pack([view], gallery).sequences)

    with torch.no_grad():
        of_captions = torch.stack([head.captions(states(text).mean(0)) for text in texts])
        pooled = torch.stack([torch.tensor(each.features).float().mean(0) for each in images])
        of_images = head.regions((pooled - head.mean) / head.spread)
        logits = [[model.match_head(states(text._replace(image=n))[:1]).item() for n in range(18)] for text in texts]
    similarity = torch.cosine_similarity(of_captions[:, None], of_images[None], dim=2) / 0.05
    return Scorer(model, tokenizer, ALONE), captions, images, similarity.numpy(), np.array(logits)


@pytest.fixture
def _in_fp32_and_small_chunks(monkeypatch):
    monkeypatch.setattr("m3p.utils.hardware.has_bf16", lambda device: False)
    monkeypatch.setattr("m3p.retrieval.scoring.CHUNK", 7)
    monkeypatch.setattr("m3p.retrieval.scoring.IMAGE_CHUNK", 5)


@pytest.mark.usefixtures("_in_fp32_and_small_chunks")
@pytest.mark.parametrize(("scoring", "passes"), [("embeddings", 19 + 18), ("exhaustive", 19 * 18)])
def test_chunks_score_as_single_sequences_do(one_by_one, scoring, passes):
    scorer, captions, images, similarity, logits = one_by_one
    scores = Ranking(scoring).score(scorer, captions, images, "")
    for each in (scores.for_captions[:], scores.for_images[:].T):
        np.testing.assert_allclose(each, logits if scoring == "exhaustive" else similarity, atol=1e-4)
        assert (each[0] == each[-1]).all()
    assert scores.passes == passes


@pytest.mark.usefixtures("_in_fp32_and_small_chunks")
@pytest.mark.parametrize("shortlist", [1, 5, 100])
def test_reranking_reorders_each_querys_shortlist_and_leaves_the_rest(one_by_one, shortlist):
    scorer, captions, images, similarity, logits = one_by_one
    scores = Ranking("rerank", shortlist, match_weight=30).score(scorer, captions[:-1], images, "")
    similarity, blend, matched = similarity[:-1], (similarity + 30 * logits)[:-1], np.zeros((19, 18), dtype=bool)
    for queries in [
        (scores.for_captions[:], similarity, blend, matched),
        (scores.for_images[:], similarity.T, blend.T, matched.T),
    ]:
        for ours, alone, blended, marks in zip(*queries, strict=True):
            order = list(np.argsort(-alone))
            assert list(np.argsort(-ours)) == sorted(order[:shortlist], key=lambda n: -blended[n]) + order[shortlist:]
            marks[order[:shortlist]] = True
    assert scores.passes == 19 + 18 + matched.sum()


def test_embeddings_that_all_tie_get_nothing_from_reranking(one_by_one, monkeypatch):
    scorer, captions, images, *_ = one_by_one
    monkeypatch.setattr(Scorer, "similarity", lambda *_: np.ones((18, 18), dtype=np.float32))
    scores = Ranking("rerank", 5, match_weight=0.5).score(scorer, captions[:18], images, "")
    assert Hits.from_scores(scores.for_captions, np.arange(18), scores.for_images).mean_recall() == 0


def test_results_count_images_and_captions_by_language(exported, data):
    results = Evaluation(exported, data).run(ALONE).languages
    assert {code: (each.images, each.captions) for code, each in results.items()} == dict.fromkeys(
        ["de", "en", "es", "ru"], (SCENES["test"], SCENES["test"])
    )
    fewer = Evaluation(exported, data, languages=["ru"], max_images=7).run(ALONE).languages
    assert [(code, each.images) for code, each in fewer.items()] == [("ru", 7)]
    assert fewer["ru"].images_sha256 != results["ru"].images_sha256


def test_folds_follow_the_sources_order_and_are_averaged(exported, data, tmp_path):
    dataset = Dataset(data)
    rows = [Row(dataset.regions.name(image), text, "en", "test") for image, text in dataset.captions("test", "en")]
    rows = rows[1::2] + rows[2::2]

    def evaluate(name, rows, **options):
        prepare_captions(rows, data / "regions", tmp_path / name)
        return Evaluation(exported, tmp_path / name, **options).run(ALONE)

    folded = evaluate("both", rows, fold_size=9)
    apart = [evaluate(str(start), rows[start : start + 9]).languages["en"].mean_recall for start in (0, 9)]
    assert folded.languages["en"].mean_recall == pytest.approx(np.mean(apart))
    assert (folded.languages["en"].images, folded.languages["en"].folds) == (18, 2)
    assert "folds of 9" in folded.protocol
    with pytest.raises(UserError, match="does not divide the 18"):
        evaluate("both", rows, fold_size=5)


def test_kernel_caches_are_small_during_an_evaluation_only(exported, data, monkeypatch):
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    seen = []
    Evaluation(exported, data, languages=["en"]).run(ALONE, lambda _: seen.append(os.environ["LRU_CACHE_CAPACITY"]))
    assert (seen, os.environ.get("LRU_CACHE_CAPACITY")) == (["64"], None)


def test_transformers_reads_the_exported_tokenizer(exported):
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(exported)("roter Kreis links").input_ids
    assert theirs == load_model(exported)[1].encode("roter Kreis links", 64).tolist()


@pytest.mark.parametrize(
    ("off", "protocol", "head"),
    [("mc_vlm", "embeddings alone", "matching"), ("contrastive", "every pair", "embedding")],
)
def test_a_model_is_scored_with_the_heads_that_it_has(data, tmp_path, off, protocol, head):
    train(data, tmp_path / "run", {f"objectives.{off}.enabled": False, "trainer.max_steps": 1})
    export_model(tmp_path / "run", tmp_path / "model")
    assert protocol in Evaluation(tmp_path / "model", data).run(ALONE).protocol
    with pytest.raises(UserError, match=f"no {head} head"):
        Evaluation(tmp_path / "model", data, ranking=Ranking("rerank")).run(ALONE)


def edit_config(change):
    def edit(model):
        config = json.loads((model / "config.json").read_text())
        change(config)
        (model / "config.json").write_text(json.dumps(config))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(lambda config: config["extractor"].update(detector="detr")), "from detr.*from shapes"),
        (edit_config(lambda config: config.update(layers=3)), r"does not fit.*encoder\.layers\.2"),
        (lambda model: os.truncate(model / "model.safetensors", 999), r"model\.safetensors is missing or damaged"),
        (lambda model: os.truncate(model / "tokenizer.json", 99), "tokenizer in .* is damaged"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(exported, data, tmp_path, damage, message):
    damage(model := shutil.copytree(exported, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        Evaluation(model, data).run(ALONE)
