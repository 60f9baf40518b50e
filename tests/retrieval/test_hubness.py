"""The penalty on captions that suit many images."""

import numpy as np
import pytest
import torch

from m3p import Retriever, UserError
from m3p.data.storage.dataset import Dataset
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.retrieval.ranking import Ranking
from m3p.retrieval.task import RetrievalTask
from tests.support import ALONE, start_model, tensors, train, tuning

pytestmark = pytest.mark.usefixtures("fp32")

SETTING, REFERENCE = "model.hubness_correction", "embedding_head.reference_images"
PLAIN = {"trainer.max_steps": 4, "validation.recall.enabled": True, "validation.recall.match_weights": "[0]"}
CORRECTED = PLAIN | {SETTING: 0.6}


@pytest.fixture(scope="module")
def corrected(data, tmp_path_factory):
    train(data, run := tmp_path_factory.mktemp("corrected"), CORRECTED)
    return run


def training_regions(data):
    dataset = Dataset(data)
    return [dataset.regions[image] for image in RetrievalTask(dataset, "train", ["en"], None, None).images]


def test_evaluation_scoring_and_search_all_follow_the_formula(corrected, data, photos, tmp_path):
    export_model(corrected, folder := tmp_path / "model")
    model, seen = Retriever.from_pretrained(folder), []
    Evaluation(folder, data, languages=["en"], ranking=Ranking("embeddings")).run(ALONE, seen.append)
    captions, files = seen[0].captions, [photos / name for name in seen[0].images]

    texts = model.encode_text(captions).astype(float)
    hubness = np.log(np.exp(texts @ model.encode_regions(training_regions(data)).T / 0.05).mean(1))
    expected = texts @ model.encode_images(files).T / 0.05 - 0.6 * hubness[:, None]
    assert np.ptp(hubness) > 0.01
    np.testing.assert_allclose(seen[0].scores[:], expected, atol=1e-4)
    np.testing.assert_allclose(model.score(captions[3], files), expected[3], atol=1e-4)
    hits = model.search(captions[3], files, top_k=2)
    np.testing.assert_allclose([hit.score for hit in hits], np.sort(expected[3])[::-1][:2], atol=1e-4)
    assert "corrects hubness at weight 0.6" in (folder / "README.md").read_text()


def test_it_leaves_training_as_it_is_and_resumes(corrected, data, tmp_path):
    train(data, tmp_path / "plain", PLAIN)
    found, expected = tensors(corrected), tensors(tmp_path / "plain")
    assert found.keys() - expected.keys() == {REFERENCE}
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)

    for steps in (2, 4):
        train(data, tmp_path / "parts", CORRECTED | {"trainer.max_steps": steps})
    torch.testing.assert_close(tensors(tmp_path / "parts"), found, rtol=0, atol=0)


def test_a_later_run_takes_its_own_images_or_none_and_text_alone_keeps_them(corrected, data, other_data):
    later = tuning(corrected) | {"data.switching.alpha": 0}
    own = start_model(other_data, later | {SETTING: 0.2}, "finetune")[0]
    expected = np.stack([each.features.astype("float32").mean(0) for each in training_regions(other_data)])
    np.testing.assert_allclose(own.get_parameter(REFERENCE), expected, atol=1e-6)
    assert start_model(other_data, later, "finetune")[0].config.hubness is None

    text = {f"objectives.{name}.enabled": False for name in ("mc_mlm", "mc_mrm", "mc_vlm", "contrastive")}
    carried = start_model(data, tuning(corrected) | text)[0]
    assert carried.config.hubness.weight == 0.6
    assert carried.get_parameter(REFERENCE).equal(tensors(corrected)[REFERENCE])


@pytest.mark.parametrize("changes", [{"model.image_embedding": "encoder"}, {"objectives.contrastive.enabled": False}])
def test_it_needs_a_direct_embedding(data, changes):
    with pytest.raises(UserError, match="hubness_correction needs"):
        start_model(data, {SETTING: 0.5} | changes)
