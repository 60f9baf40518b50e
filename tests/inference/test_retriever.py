import numpy as np
import pytest
import torch
from PIL import Image

from m3p import Retriever, UserError
from m3p.data.storage.dataset import Dataset
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.inference.nearest import Nearest
from m3p.retrieval.ranking import Ranking
from tests.support import ALONE, contents, metrics, train, tuning

pytestmark = pytest.mark.usefixtures("fp32")


@pytest.fixture
def model(exported):
    return Retriever.from_pretrained(exported)


def evaluated(folder, data, **ranking):
    """What evaluation computes from the stored regions."""
    seen = []
    Evaluation(folder, data, languages=["ru"], ranking=Ranking(**ranking)).run(ALONE, seen.append)
    return seen[0]


def test_photos_embed_and_score_as_their_stored_regions_do(model, exported, data, photos):
    apart, whole = evaluated(exported, data, scoring="embeddings"), evaluated(exported, data, shortlist=99)
    files = [photos / name for name in apart.images]
    cosines = model.encode_text(apart.captions) @ model.encode_images(files).T
    np.testing.assert_allclose(cosines / 0.05, apart.scores[:], atol=1e-4)
    np.testing.assert_allclose(model.score(whole.captions, files[::-1]), whole.scores[:][:, ::-1].diagonal(), atol=1e-4)
    np.testing.assert_allclose(model.score(whole.captions[3], files), whole.scores[3], atol=1e-4)


@pytest.mark.parametrize("without", [None, "mc_vlm", "contrastive"])
def test_search_orders_as_evaluation_does_with_whichever_heads_there_are(data, exported, photos, tmp_path, without):
    if without:
        changes = tuning(exported) | {f"objectives.{without}.enabled": False, "trainer.max_steps": 3}
        train(data, tmp_path / "run", changes, verb="finetune")
        export_model(tmp_path / "run", exported := tmp_path / "model")
    answers, model = evaluated(exported, data), Retriever.from_pretrained(exported)
    files = [photos / name for name in answers.images]
    for caption, scores in zip(answers.captions[:4], answers.scores, strict=False):
        hits, best = model.search(caption, files, top_k=7), np.argsort(-scores)[:7]
        assert [(hit.number, hit.file) for hit in hits] == [(number, files[number]) for number in best]
        assert [hit.score for hit in hits] == pytest.approx(scores[best], abs=1e-4)
    if without == "contrastive":
        with pytest.raises(UserError, match="no embeddings"):
            model.encode_text("red")


@pytest.mark.gpu
@pytest.mark.parametrize("fusion", ["joint", "concat"])
def test_a_gpu_scores_as_a_cpu_does(data, photos, tmp_path, fusion):
    train(data, tmp_path / "run", {"model.fusion": fusion})
    export_model(tmp_path / "run", tmp_path / "model")
    models = (Retriever.from_pretrained(tmp_path / "model", device=device) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(*(model.score("red circle", sorted(photos.iterdir())) for model in models), atol=1e-3)


def test_one_or_many_or_none_as_paths_or_images(model, photos):
    file = min(photos.iterdir())
    turned = Image.open(file).convert("RGBA").rotate(180)
    turned.getexif()[0x0112] = 3  # stored upside down
    many = model.encode_images(iter([file, str(file), turned]))
    np.testing.assert_allclose(many, [model.encode_images(each) for each in (turned, str(file), file)], atol=1e-6)
    np.testing.assert_allclose(many[0], many[2], atol=1e-6)
    np.testing.assert_allclose(model.encode_text([" grün\n", "x"])[0], model.encode_text("gru\u0308n"), atol=1e-6)
    assert model.encode_text([]).shape == model.encode_images([]).shape == (0, 24)
    assert (model.search("red", []), model.score([], []).shape) == ([], (0,))
    assert [hit.file for hit in model.search("red", [turned])] == [None]


def test_mistakes_are_explained(model, photos, caplog):
    file = min(photos.iterdir())
    for call, message in [
        (lambda: model.encode_text(" "), "empty"),
        (lambda: model.encode_images(photos / "absent.png"), "absent.png"),
        (lambda: model.score(["red", "blue"], [file]), "2 texts and 1 photos"),
        (lambda: model.search("red", [file], top_k=0), "top_k"),
        (lambda: model.save_pretrained(photos), "already exists"),
        (lambda: Retriever.from_pretrained(str(photos / "absent")), "no model at"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    model.encode_text("red " * 999)
    assert f"only the first {model.config.positions} tokens" in caplog.text


def test_a_text_is_read_past_the_length_that_training_cuts_at(model, caplog):
    start = "red " * 40
    assert len(model.tokenizer.encode(start, 999)) > model.config.max_caption_tokens
    circle, square = model.encode_text([start + "circle", start + "square"])
    assert np.abs(circle - square).max() > 1e-4
    assert not caplog.text


def test_saving_gives_the_export_back(model, exported, tmp_path):
    model.save_pretrained(tmp_path / "copy")
    assert contents(tmp_path / "copy") == contents(exported)


def test_the_card_has_the_data_languages_and_scores(data, exported, tmp_path):
    train(data, tmp_path / "run", tuning(exported) | {"validation.recall.languages": "[de]"}, verb="finetune")
    logged = metrics(tmp_path / "run")[export_model(tmp_path / "run", tmp_path / "model").origin().step - 1]
    card = (tmp_path / "model" / "README.md").read_text()
    for expected in (
        'language: ["de", "en", "es", "ru"]',
        "Stream `pairs`: 96 captions in en, 80% of them code-switched with en-de, en-es, en-ru.",
        Dataset(data).fingerprint("captions"),
        f"| mean_recall/de | {logged['val/mean_recall/de']:.1f} |",
    ):
        assert expected in card
    assert str(tmp_path.parent) not in card
    own, _, inherited = card.partition("## The model that it started from")
    assert "Stream `texts`" not in own
    assert "lines in de, en, es, ru." in inherited
    assert card.count("library_name") == 1


@pytest.mark.parametrize(("size", "width", "spread"), [(3, 5, 1), (5000, 96, 1), (5000, 96, 0.01), (5000, 7, 1)])
def test_the_nearest_are_those_of_a_full_product(size, width, spread):
    torch.manual_seed(0)
    embeddings = torch.nn.functional.normalize(torch.randn(width) + spread * torch.randn(size, width))
    nearest = Nearest(embeddings)
    for query in torch.nn.functional.normalize(torch.randn(20, width)):
        cosines, rows = nearest(query, 16)
        exact = embeddings.double() @ query.double()
        torch.testing.assert_close(cosines, exact.sort(descending=True).values[:16].float(), rtol=0, atol=1e-6)
        torch.testing.assert_close(cosines, exact[rows].float(), rtol=0, atol=1e-6)
