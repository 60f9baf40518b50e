"""SigLIP 2's text tower and ModernBERT, held to transformers' own."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from m3p.data.packing import RegionTable, View, pack
from m3p.data.samples import Regions
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.inputs.extractor import ExtractorInfo
from m3p.model.folder import load_model
from m3p.model.importers.registry import open_pretrained
from m3p.retrieval.scoring import Scorer
from m3p.training.initial import build_model
from m3p.utils.errors import UserError
from tests.cluster.helpers import rewound
from tests.model.test_network import PATHS, gradients, tuned_losses
from tests.reference import padded_losses
from tests.support import ALONE, PARALLEL, assert_identical, batch_of, save_family, start_model, starting, train

SENTENCES = ["A red circle at left, and a dog.", "Ein Hund läuft.", "синий круг", "公園で犬が走っている。"]
SIGLIP = "google/siglip2-base-patch16-224"
FAMILIES = pytest.mark.parametrize("family", ["siglip", "modernbert"])


def states(model, tokenizer, sentences):
    packed = pack([View(tokenizer.encode(each, 999), 0) for each in sentences], RegionTable.of({}))
    return model.eval()(packed.sequences)[packed.pooling(range(len(sentences)))[0]].split(packed.lengths.tolist())


@torch.no_grad()
def assert_is_modernbert(data, name, sentences):
    model, builder = start_model(data, starting(name))
    source = transformers.AutoModelForMaskedLM.from_pretrained(name, attn_implementation="eager")
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert len(their_tokenizer(sentences[-1]).input_ids) > 2 * source.config.sliding_window
    for sentence in sentences:
        (hidden,) = states(model, builder.encoding.tokenizer, [sentence])
        tokens = their_tokenizer(sentence, return_tensors="pt").input_ids
        expected = source.model(tokens).last_hidden_state[0]
        torch.testing.assert_close(hidden, expected, rtol=0, atol=1e-4)
        logits = source.decoder(source.head(expected))
        torch.testing.assert_close(model.word_head.logits(expected), logits, rtol=0, atol=1e-4)


@torch.no_grad()
def assert_is_siglip(data, name, end=""):
    """`end` is the end token, for a tokenizer that would also add a start token."""
    model, builder = start_model(data, starting(name))
    source, tokenizer = transformers.SiglipTextModel.from_pretrained(name), builder.encoding.tokenizer
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [each.lower() + end for each in SENTENCES]
    inputs = their_tokenizer(texts, padding="max_length", max_length=64, add_special_tokens=not end)
    expected = source(torch.tensor(inputs.input_ids))
    for hidden, theirs in zip(states(model, tokenizer, SENTENCES), expected.last_hidden_state, strict=True):
        torch.testing.assert_close(hidden, theirs.roll(1, 0)[: len(hidden)], rtol=0, atol=1e-4)
    scorer = Scorer(model, tokenizer, ALONE)
    captions = scorer.distinct(SENTENCES)
    embeddings = scorer.embed_captions(captions.views)[captions.rows]
    torch.testing.assert_close(embeddings, torch.nn.functional.normalize(expected.pooler_output), rtol=0, atol=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_a_modernbert_folder_gives_transformers_states_and_logits(data, tmp_path, tied):
    assert_is_modernbert(data, save_family(data, tmp_path, "modernbert", tie_word_embeddings=tied), SENTENCES[::-1])


@pytest.mark.real
def test_modernbert_base_gives_transformers_states_and_logits(data):
    assert_is_modernbert(data, "answerdotai/ModernBERT-base", [*SENTENCES, " ".join(SENTENCES * 4)])


def test_a_siglip_folder_gives_transformers_states_and_embeddings(data, tmp_path, fp32):
    assert_is_siglip(data, save_family(data, tmp_path, "siglip"), end="</s>")


@pytest.mark.real
def test_siglip_2_gives_transformers_states_and_embeddings(data, fp32):
    assert_is_siglip(data, SIGLIP)


@pytest.mark.parametrize("own", [True, False])
def test_siglip_passes_its_own_features_through_and_says_so_of_others(data, tmp_path, fp32, caplog, own):
    model, builder = start_model(data, starting(folder := save_family(data, tmp_path / "tiny-siglip", "siglip")))
    options = {"model": "hub/tiny-siglip" if own else "hub/other"}
    extractor = ExtractorInfo(detector="grid", options=options, feature_dim=16, num_classes=0)
    model, features = (
        build_model(replace(model.config, extractor=extractor), builder.objectives),
        2 + torch.randn(9, 5, 16),
    )
    model.embedding_head.standardise(list(features))
    caplog.clear()
    with caplog.at_level(logging.INFO, "m3p"):
        new = open_pretrained(str(folder), None).copy_into(model)
    images = [Regions(each.numpy(), np.zeros((5, 4)), np.zeros(5)) for each in features]
    found = Scorer(model.eval(), builder.encoding.tokenizer, ALONE).embed_images(images)
    assert torch.allclose(found, torch.nn.functional.normalize(features[:, 0]), atol=1e-3) == own
    assert ("starts anew" in caplog.text) == ("embedding_head.regions.weight" in new) == (not own)


@FAMILIES
@pytest.mark.parametrize(("device", "compiled"), PATHS)
@pytest.mark.parametrize("images", ["direct", "encoder"])
def test_every_objective_matches_the_padded_reference(translated, tmp_path, family, images, device, compiled):
    changes = starting(save_family(translated, tmp_path, family)) | PARALLEL | {"model.image_embedding": images}
    model, builder = start_model(translated, changes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    batch = batch_of(builder, range(12), range(6), range(7))
    expected = padded_losses(model, batch)
    expected_gradients = gradients(model, expected)

    model.to(device).encoder.recompute_activations = images == "encoder"
    if compiled:
        model.compile_kernels()
    losses = {name: each.mean().cpu() for name, each in tuned_losses(model, builder, batch, device).losses.items()}
    assert len(losses) == 7
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(gradients(model, losses), expected_gradients, rtol=1e-3, atol=1e-4)


@FAMILIES
def test_a_run_resumes_exactly_and_its_model_is_evaluated_and_fine_tuned(data, tmp_path, family):
    changes = starting(save_family(data, tmp_path / "start", family)) | {"model.dropout": 0.1, "trainer.max_steps": 6}
    train(data, tmp_path / "whole", changes)
    train(data, rewound(tmp_path / "whole", tmp_path / "resumed", 5), changes)
    assert_identical(tmp_path / "resumed", tmp_path / "whole")

    export_model(tmp_path / "whole", tmp_path / "model")
    assert Evaluation(tmp_path / "model", data).run(ALONE).languages["de"].images == 19
    stored = load_model(tmp_path / "model")[0]
    model, builder = start_model(data, starting(tmp_path / "model"), "finetune")
    found, expected = (states(each, builder.encoding.tokenizer, SENTENCES) for each in (model, stored))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@FAMILIES
def test_the_concatenation_head_reads_both_the_caption_and_the_image(data, tmp_path, family):
    changes = starting(save_family(data, tmp_path, family)) | {"model.fusion": "concat"}
    model, builder = start_model(data, changes, "finetune")
    scorer, images = Scorer(model.eval(), builder.encoding.tokenizer, ALONE), [builder.regions[n] for n in range(2)]
    logits = scorer.match(scorer.distinct(SENTENCES[:2]).views, images, np.ones((2, 2), bool), "")
    assert len(np.unique(logits)) == 4


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("modernbert", {"mlp_bias": True}, "mlp_bias=True"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_type=linear"),
        ("siglip", {"projection_size": 8}, "projection_size=8"),
    ],
)
def test_a_variant_that_the_encoder_cannot_express_is_refused(data, tmp_path, family, options, message):
    with pytest.raises(UserError, match=message):
        start_model(data, starting(save_family(data, tmp_path, family, **options)))


def test_another_family_is_refused_with_the_list(data, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"is a gpt2.*modernbert, siglip"):
        start_model(data, starting(tmp_path))
