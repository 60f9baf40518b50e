"""CLIP and SigLIP through m3p evaluate, held to transformers' own forward pass and to CLIP_benchmark's metric."""

import importlib
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from m3p.cli.main import run
from m3p.data.storage.dataset import Dataset
from m3p.evaluation.evaluate import Evaluation
from m3p.ingest.captions import Row, prepare_captions
from m3p.ingest.extract import Extraction
from m3p.ingest.shapes import Shapes
from m3p.retrieval.ranking import Ranking
from m3p.retrieval.recall import KS, Hits
from m3p.utils.errors import UserError
from tests.support import ALONE, captions_of, save_dual_encoder, save_tiny


def scores_of(model, data, **options):
    seen = []
    results = Evaluation(model, data, languages=["de"], **options).run(ALONE, seen.append)
    return results, seen[0]


@pytest.mark.parametrize("kind", [transformers.CLIPModel, transformers.SiglipModel])
@torch.no_grad()
def test_scores_are_those_of_the_models_own_forward_pass(data, tmp_path, kind, fp32):
    results, answers = scores_of(save_dual_encoder(data, tmp_path, kind), data)
    model, tokenizer = kind.from_pretrained(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    photos = [Image.open(data.parent / "images" / name).convert("RGB") for name in answers.images]
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path)(photos, return_tensors="pt")
    for row, caption in enumerate(answers.captions):
        if kind is transformers.SiglipModel:
            tokens = tokenizer(caption.lower(), padding="max_length", max_length=64).input_ids
        else:
            tokens = tokenizer(caption).input_ids
        output = model(torch.tensor([tokens]), **pixels)
        np.testing.assert_allclose(answers.scores[row], (output.text_embeds @ output.image_embeds.T)[0], atol=1e-5)
    assert (results.model.name, results.model.seed, results.training_overlap.checked) == (
        str(tmp_path),
        None,
        "unknown",
    )
    assert results.languages["de"].passes == 19 + len(set(answers.captions))


def test_it_is_the_same_test_as_an_m3p_models(data, exported, tmp_path):
    ours, theirs = (
        scores_of(model, data, max_images=12, fold_size=6)[0].languages["de"]
        for model in (exported, save_dual_encoder(data, tmp_path, transformers.CLIPModel))
    )
    for fact in ("images_sha256", "captions_sha256", "folds", "chance"):
        assert getattr(ours, fact) == getattr(theirs, fact)


def test_photos_are_found_in_tars_and_after_a_move_and_changed_ones_are_refused(data, photos, tmp_path):
    model = save_dual_encoder(data, tmp_path / "clip", transformers.CLIPModel)
    expected = scores_of(model, data)[0].languages["de"].mean_recall
    (tmp_path / "tars").mkdir()
    with tarfile.open(tmp_path / "tars/0.tar", "w") as tar:
        for photo in sorted(photos.iterdir()):
            tar.add(photo, photo.name)
    for folder, prefix in ((tmp_path / "tars", "0.tar/"), (photos, "")):
        own = tmp_path / f"{folder.name}-data"
        Extraction(folder, own / "regions").run(Shapes())
        rows = [Row(prefix + name, text, "de", "test") for name, text in captions_of(data, "test", "de")]
        prepare_captions(rows, own / "regions", own)
        assert scores_of(model, own)[0].languages["de"].mean_recall == expected

    moved = shutil.copytree(photos, tmp_path / "moved")
    first, second = sorted(photos.iterdir())[:2]
    shutil.copy(second, first)
    with pytest.raises(UserError, match=f"{first.name} has changed"):
        scores_of(model, own)
    first.unlink()
    with pytest.raises(UserError, match=f"no photo {first.name}.*--images"):
        scores_of(model, own)
    assert scores_of(model, own, images=moved)[0].languages["de"].mean_recall == expected


def test_a_text_encoder_and_reranking_are_refused(data, tmp_path):
    with pytest.raises(UserError, match="is a bert, which does not embed both"):
        scores_of(save_tiny(data, tmp_path / "bert", transformers.BertModel), data)
    with pytest.raises(UserError, match="no matching head"):
        scores_of(save_dual_encoder(data, tmp_path / "clip", transformers.CLIPModel), data, ranking=Ranking("rerank"))


@pytest.mark.real
def test_recall_is_clip_benchmarks_on_siglip_2s_scores(real_data, tmp_path, monkeypatch):
    # Without its dependencies, which its metric does not use.
    install = "-m pip install --quiet --no-deps clip_benchmark==1.6.2 --target"
    subprocess.run([sys.executable, *install.split(), tmp_path / "packages"], check=True)
    monkeypatch.syspath_prepend(tmp_path / "packages")
    metric = importlib.import_module("clip_benchmark.metrics.zeroshot_retrieval")

    def agrees(scores, image_of_caption, recalls):
        scores = torch.from_numpy(scores)
        positive = torch.from_numpy(image_of_caption[:, None] == np.arange(scores.shape[1]))
        theirs = [
            [100 * (metric.recall_at_k(*sides, k) > 0).double().mean().item() for k in KS]
            for sides in ((scores.T, positive.T), (scores, positive))
        ]
        np.testing.assert_allclose(recalls, theirs, rtol=1e-12)

    Extraction(real_data / "coco/val2017", tmp_path / "regions").run(Shapes())
    annotations = real_data / "coco/annotations/captions_val2017.json"
    run(
        [
            "prepare",
            "coco",
            "--test",
            str(annotations),
            "--regions",
            str(tmp_path / "regions"),
            "--out",
            str(tmp_path / "data"),
        ]
    )
    seen = []
    english = Evaluation("google/siglip2-base-patch16-224", tmp_path / "data").run(ALONE, seen.append).languages["en"]
    assert len(Dataset(tmp_path / "data").regions) == english.images == 50 and english.mean_recall > 97
    scores, owners = seen[0].scores[:], seen[0].image_of_caption
    agrees(scores, owners, [list(english.image_to_text.values()), list(english.text_to_image.values())])
    # SigLIP 2 hardly ever misses here, so again with scores that often do.
    noisy = scores + np.random.default_rng(0).normal(0, 0.1, scores.shape)
    hits = Hits.from_scores(noisy, owners)
    assert hits.recalls().max() < 95
    agrees(noisy, owners, hits.recalls())
