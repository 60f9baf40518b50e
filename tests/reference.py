"""M3P written the plain way: padded batches, torch's own transformer layer, and every logit."""

from functools import partial
from itertools import permutations
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.reference_families import encode_as_modernbert, encode_as_siglip

TORCH_NAMES = {
    "qkv.": "self_attn.in_proj_",
    "attention_out.": "self_attn.out_proj.",
    "attention_norm.": "norm1.",
    "expand.": "linear1.",
    "contract.": "linear2.",
    "output_norm.": "norm2.",
}


class Shown(NamedTuple):
    """One sequence, as the model is shown it."""

    start: int
    tokens: torch.Tensor
    languages: torch.Tensor
    features: torch.Tensor
    boxes: torch.Tensor
    visible: torch.Tensor


def unpack(sequences):
    shown, start, cls, img = [], 0, len(sequences.tokens), len(sequences.tokens) + 1
    for length in [length for count, length in sequences.runs for _ in range(count)]:
        rows = sequences.order[start : start + length]
        text, slots = rows[rows < cls], rows[rows > img] - img - 1
        if len(slots) and len(text):  # [CLS] stands where the caption's start token would
            text = torch.cat([text[:1] - 1, text])
        regions = sequences.regions[slots]
        features = sequences.features[regions].float() * sequences.visible[slots, None]
        shown.append(
            Shown(
                start,
                sequences.tokens[text],
                sequences.languages[text],
                features,
                sequences.boxes[regions],
                sequences.visible[slots],
            )
        )
        start += length
    return shown


def _linear(model, x, name):
    layer = model.get_submodule(name)
    return F.linear(x, layer.weight, layer.bias)


def _norm(model, x, name):
    layer = model.get_submodule(name)
    return F.layer_norm(x, [model.config.width], layer.weight, layer.bias, model.config.norm_eps)


def embed_plainly(model, shown):
    p, linear, norm = dict(model.named_parameters()), partial(_linear, model), partial(_norm, model)
    family, tokens, languages = model.config.family, shown.tokens, shown.languages
    if family == "siglip" and len(tokens):
        pads = model.config.positions - len(tokens) + 1
        tokens = F.pad(tokens[1:], (0, pads), value=model.config.pad_token)
        languages = F.pad(languages[1:], (0, pads), value=languages[-1])
    text = p["embeddings.text.words.weight"][tokens] + p["embeddings.text.languages.weight"][languages]
    if family != "modernbert":
        text = text + p["embeddings.text.positions.weight"][: len(text)]
    if family != "siglip":
        text = norm(text, "embeddings.text.norm")
    if not len(shown.boxes):
        return text
    standard = (shown.features - p["embeddings.regions.mean"]) / p["embeddings.regions.spread"]
    regions = linear(standard * shown.visible[:, None], "embeddings.regions.features")
    regions = regions + linear(shown.boxes, "embeddings.regions.boxes")
    cls, img = norm(p["embeddings.regions.markers"], "embeddings.regions.norm").split(1)
    text = text if family == "siglip" else torch.cat([cls[: len(text)], text[1:]])
    return torch.cat([text, img, norm(regions, "embeddings.regions.norm")])


def encode_plainly(model, embedded):
    """The final states of these sequences, end to end."""
    config, hidden = model.config, pad_sequence(embedded, batch_first=True)
    padding = torch.arange(hidden.shape[1]) >= torch.tensor([len(each) for each in embedded])[:, None]
    layer = nn.TransformerEncoderLayer(
        config.width, config.heads, config.feed_forward, 0.0, "gelu", config.norm_eps, batch_first=True
    )
    for number in range(config.layers):
        weights = {
            theirs + kind: model.get_parameter(f"encoder.layers.{number}.{ours}{kind}")
            for ours, theirs in TORCH_NAMES.items()
            for kind in ("weight", "bias")
        }
        hidden = torch.func.functional_call(layer, weights, hidden, {"src_key_padding_mask": padding}, strict=True)
    return hidden[~padding]


def _infonce(temperature, first, second, samples, related, ignored_extras=(), self_normalisation=0):
    """Rows of `second` after the samples' own are negatives for `first`, but for `ignored_extras`."""
    logits = F.cosine_similarity(first[:, None], second[None], dim=2) / temperature
    for (i, one), (j, other) in permutations(enumerate(samples), 2):
        if related(one, other):
            logits[i, j] = -torch.inf
    for i, j in ignored_extras:
        logits[i, j] = -torch.inf
    answers = torch.arange(len(logits))
    loss = (F.cross_entropy(logits, answers) + F.cross_entropy(logits.T[: len(logits)], answers)) / 2
    if not self_normalisation:
        return loss
    wrong = [torch.cat([row[:n], row[n + 1 :]]).double() for n, row in enumerate(logits)]
    return loss + self_normalisation * torch.stack([row.exp().sum().log() for row in wrong]).var(correction=0).float()


def _image_text(model, batch, means, self_normalisation):
    pairs, head = batch.samples["pairs"].items, model.embedding_head
    listed = batch.targets["contrastive"].values.transpose(0, 1).flatten(0, 1).tolist()
    if model.config.image_embedding == "direct":
        regions = [batch.sequences.features[start:stop].float() for start, stop, _ in listed]
        pooled = torch.stack(
            [each[0] if model.config.extractor.detector == "grid" else each.mean(0) for each in regions]
        )
        images = _linear(model, (pooled - head.mean) / head.spread, "embedding_head.regions")
    else:
        images = _linear(model, means[len(pairs) :], "embedding_head.images")
    captions = _linear(model, means[: len(pairs)], "embedding_head.captions")

    def related(one, other):
        return one.image == other.image or one.original == other.original

    right = [{other.image for other in pairs if related(one, other)} for one in pairs]
    ignored = [(i, j) for i in range(len(pairs)) for j in range(len(pairs), len(listed)) if listed[j][2] in right[i]]
    return _infonce(model.config.temperature, captions, images, pairs, related, ignored, self_normalisation)


def _translation(model, batch, means):
    """With the default temperature. English, which comes first in the tests' data, is paired with images."""
    english, other = _linear(model, means, "embedding_head.captions").chunk(2)
    return _infonce(
        0.15, english.detach(), other, batch.samples["parallel"].items, lambda a, b: set(a.texts) & set(b.texts)
    )


def padded_losses(model, batch, self_normalisation=0):
    """The mean loss of each objective."""
    linear = partial(_linear, model)

    def transform(x, head):
        return _norm(model, F.gelu(linear(x, f"{head}.transform.dense")), f"{head}.transform.norm")

    shown = unpack(batch.sequences)
    encode = {"siglip": encode_as_siglip, "modernbert": encode_as_modernbert}.get(model.config.family)
    embedded = [embed_plainly(model, each) for each in shown]
    hidden = encode(model, embedded, shown) if encode else encode_plainly(model, embedded)
    losses = {}
    for name, wanted in batch.targets.items():
        if name in ("contrastive", "translation_contrastive"):
            means = torch.stack([hidden[wanted.rows[wanted.owners == n]].mean(0) for n in wanted.owners.unique()])
            image_text = partial(_image_text, self_normalisation=self_normalisation)
            losses[name] = (image_text if name == "contrastive" else _translation)(model, batch, means)
        elif name == "mc_vlm":
            logits = linear(hidden, "match_head")[wanted.rows, 0]
            losses[name] = F.binary_cross_entropy(logits.sigmoid(), wanted.values.float())
        elif name == "mc_mrm":
            states = transform(hidden, "region_head")[wanted.rows]
            truth = batch.sequences.features[wanted.values].float()
            losses[name] = F.mse_loss(linear(states, "region_head.features"), truth) + F.cross_entropy(
                linear(states, "region_head.classes"), batch.classes[wanted.values]
            )
        else:
            losses[name] = F.cross_entropy(
                linear(transform(hidden, "word_head"), "word_head")[wanted.rows], wanted.values
            )
    return losses
