"""Exports, as transformers and sentence-transformers read them."""

import json
import subprocess
import sys
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from m3p import Retriever
from m3p.cli.main import run
from m3p.data.packing import RegionTable, View, pack
from m3p.ingest.textfile import tidy
from m3p.model.folder import load_model, save_model
from m3p.model.network import M3P
from m3p.utils.errors import UserError
from tests.support import save_family, save_tiny, start_model, starting

TEXTS = ["A red circle at left.", unicodedata.normalize("NFD", " ein  grünes\tQuadrat "), "синий круг", "red " * 600]
TINY = {
    "bert": "bert",
    "untied": "bert",
    "xlm-roberta": "xlm-roberta",
    "modernbert": "modernbert",
    "one-layer": "modernbert",
    "siglip": "siglip_text_model",
    "scratch": "xlm-roberta",
    "concat": "xlm-roberta",
    "authors": "xlm-roberta",
}
REAL = {
    "FacebookAI/xlm-roberta-base": "xlm-roberta",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "bert",
    "answerdotai/ModernBERT-base": "modernbert",
    "google/siglip2-base-patch16-224": "siglip_text_model",
}


def export(model, folder, *formats):
    for each in formats:
        run(["export", str(model), "--format", each, "--out", str(folder / each)])


def store(data, folder, changes, noise, **config_changes):
    """A model whose weights have all moved from where they start, as training would move them."""
    model, builder = start_model(data, changes)
    if config_changes:
        model = M3P(replace(model.config, **config_changes), ["match_head", "embedding_head"])
    weights = {name: each.detach() + noise * torch.randn_like(each) for name, each in model.named_parameters()}
    (folder / "m3p").mkdir(parents=True)
    save_model(folder / "m3p", model.config, weights, builder.encoding.tokenizer)
    export(folder / "m3p", folder, "transformers", "sentence-transformers")
    return folder


def read_without_m3p(root, folders):
    (root / "texts.json").write_text(json.dumps(TEXTS))
    program = Path(__file__).with_name("without_m3p.py")
    subprocess.run([sys.executable, "-I", program, root / "texts.json", root / "found.pt", *folders], check=True)
    return torch.load(root / "found.pt")


@torch.no_grad()
def assert_same_model(folder, found, model_type):
    assert (found["type"], found["random"]) == (model_type, [])
    model, tokenizer = load_model(folder / "m3p")
    config = model.eval().config
    views = [View(tokenizer.encode(tidy(text), config.positions), config.languages.index("en")) for text in TEXTS]
    ours = [model(pack([view], RegionTable.of({})).sequences) for view in views]
    for states, theirs in zip(ours, found["states"], strict=True):
        theirs = theirs.roll(1, 0) if config.family == "siglip" else theirs  # our first row is its last
        torch.testing.assert_close(states, theirs[: len(states)], rtol=0, atol=1e-4)
    assert ("logits" in found) == ("word_head" in model.head_names and config.family != "siglip")
    if "logits" in found:
        logits = model.word_head.logits(ours[0])
        torch.testing.assert_close(logits.softmax(1), found["logits"][: len(logits)].softmax(1), rtol=0, atol=1e-4)
        assert found["pair"].shape == (1, 2)
    embeddings = torch.from_numpy(Retriever.from_pretrained(folder / "m3p", device="cpu").encode_text(TEXTS))
    torch.testing.assert_close(embeddings, found["embeddings"], rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def tiny(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    torch.manual_seed(0)
    starts = {
        "bert": save_tiny(data, root / "a", transformers.BertForMaskedLM),
        "untied": save_tiny(data, root / "b", transformers.BertForMaskedLM, tie_word_embeddings=False),
        "xlm-roberta": save_tiny(data, root / "c", transformers.XLMRobertaForMaskedLM),
        "modernbert": save_family(data, root / "d", "modernbert", max_position_embeddings=128),
        "siglip": save_family(data, root / "e", "siglip"),
    }
    changes = {name: starting(each) for name, each in starts.items()}
    changes |= {"one-layer": changes["modernbert"] | {"model.layers": 1}, "scratch": {}}
    changes["concat"] = {"model.fusion": "concat"}
    folders = [store(data, root / name, its, 0.1) for name, its in changes.items()]
    folders.append(store(data, root / "authors", {}, 0.1, regions_first=True))
    return root, read_without_m3p(root, folders)


@pytest.mark.package
@pytest.mark.parametrize("name", TINY)
def test_the_libraries_give_our_states_logits_and_embeddings(tiny, name):
    root, found = tiny
    assert_same_model(root / name, found[name], TINY[name])


@pytest.mark.real
@pytest.mark.parametrize("name", REAL)
def test_so_they_do_with_real_weights_and_tokenizers(data, tmp_path, name):
    folder = store(data, tmp_path / "model", starting(name) | {"model.layers": 2}, 1e-3)
    assert_same_model(folder, read_without_m3p(tmp_path, [folder])["model"], REAL[name])


def test_the_card_says_what_was_left_out(plain_run, tmp_path):
    export(plain_run, tmp_path, "transformers", "sentence-transformers")
    checkpoint, embedder = (
        (tmp_path / each / "README.md").read_text().split("## Left out")[1]
        for each in ("transformers", "sentence-transformers")
    )
    for card in (checkpoint, embedder):
        assert all(part in card for part in ("images", "matching head", "language embeddings", "> - 10 steps on"))
    assert "MLM head" in embedder and "MLM head" not in checkpoint
    assert "projection" in checkpoint and "projection" not in embedder


def test_transformers_refuses_our_own_format_and_does_not_load_it_at_random(data, tmp_path):
    store(data, tmp_path, starting(save_tiny(data, tmp_path / "init", transformers.BertForMaskedLM)), 0)
    with pytest.raises(ValueError, match="model_type"):
        transformers.AutoModel.from_pretrained(tmp_path / "m3p")


def test_a_model_without_embeddings_is_no_sentence_transformer(data, tmp_path):
    with pytest.raises(UserError, match="no caption embeddings"):
        store(data, tmp_path, {"objectives.contrastive.enabled": False}, 0)
    assert (tmp_path / "transformers").exists() and not (tmp_path / "sentence-transformers").exists()
    with pytest.raises(UserError, match="is a model of transformers"):
        export(tmp_path / "transformers", tmp_path / "again", "m3p")
