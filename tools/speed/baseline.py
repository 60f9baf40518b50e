"""M3P as a good engineer would write it in a day: transformers' XLM-R on padded batches, with SDPA.

Its encoder starts as a copy of m3p's, so that the two sides' losses can be compared. To save memory, the weights of the
embeddings and heads are m3p's own.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, linear, normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import XLMRobertaConfig, XLMRobertaModel

from m3p.data.draft import Batch
from m3p.data.packing import View, join
from m3p.model.embeddings import Embeddings
from m3p.model.network import M3P
from tools.speed.samples import REGIONS

LAYER_NAMES = {
    "attention.output.dense": "attention_out",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "expand",
    "output.dense": "contract",
    "output.LayerNorm": "output_norm",
}


@dataclass
class Padded:
    """Sequences of one kind: the text, padded to the longest, then the regions."""

    tokens: Tensor
    present: Tensor
    images: Tensor
    visible: Tensor
    rows: Tensor  # the predicted positions, in the flattened batch
    targets: Tensor


@dataclass
class PaddedBatch:
    parts: dict[str, Padded]  # by objective, and the contrastive loss's `captions` and `images`
    features: Tensor  # [images, regions, feature_dim]
    boxes: Tensor
    classes: Tensor


def _pad(views: list[View], rows: Tensor, targets: Tensor) -> Padded:
    tokens = pad_sequence([torch.from_numpy(view.tokens) for view in views], batch_first=True, padding_value=-1)
    shown = [view for view in views if view.image is not None]
    visible = join((np.ones(REGIONS, bool) if view.visible is None else view.visible for view in shown), bool)
    images = torch.tensor([view.image for view in shown])
    return Padded(tokens.clamp(min=0), tokens >= 0, images, visible.view(-1, REGIONS), rows, targets)


def pad_batch(batch: Batch) -> PaddedBatch:
    parts, whole, nothing = {}, batch.draft.embedded or [], torch.empty(0)
    for name, asked in batch.draft.wanted.items():
        longest = max(len(each.view.tokens) for each in asked)
        length = longest + (name != "xmlm") * (1 + REGIONS)
        rows = join(
            number * length + (longest + 1 + each.targets if name == "mc_mrm" else each.places)
            for number, each in enumerate(asked)
        )
        parts[name] = _pad([each.view for each in asked], rows, batch.predictions[name].targets)
    parts["captions"] = _pad([view._replace(image=None) for view in whole], nothing, nothing)
    parts["images"] = _pad([view._replace(tokens=view.tokens[:0]) for view in whole], nothing, nothing)
    features, boxes = (each.unflatten(0, (-1, REGIONS)) for each in (batch.sequences.features, batch.sequences.boxes))
    return PaddedBatch(parts, features, boxes, batch.classes)


def _encoder(model: M3P) -> nn.Module:
    config = model.config
    encoder = XLMRobertaModel(
        XLMRobertaConfig(
            vocab_size=3,
            hidden_size=config.width,
            num_hidden_layers=config.layers,
            num_attention_heads=config.heads,
            intermediate_size=config.feed_forward,
            layer_norm_eps=config.norm_eps,
            hidden_dropout_prob=config.dropout,
            attention_probs_dropout_prob=config.attention_dropout,
            attn_implementation="sdpa",
        ),
        add_pooling_layer=False,
    ).encoder
    for theirs, ours in zip(encoder.layer, model.encoder.layers, strict=True):
        for their_name, our_name in LAYER_NAMES.items():
            theirs.get_submodule(their_name).load_state_dict(ours.get_submodule(our_name).state_dict())
        for third, name in enumerate(("query", "key", "value")):
            weights = {kind: each.chunk(3)[third] for kind, each in ours.get_submodule("qkv").state_dict().items()}
            theirs.attention.self.get_submodule(name).load_state_dict(weights)
    return encoder


class Baseline(nn.Module):
    def __init__(self, model: M3P) -> None:
        super().__init__()
        self.config, self.encoder = model.config, _encoder(model)
        assert isinstance(model.embeddings, Embeddings) and model.embeddings.regions is not None
        self.text, self.regions = model.embeddings.text, model.embeddings.regions
        self.word_head, self.region_head = model.word_head, model.region_head
        self.match_head, self.embedding_head = model.match_head, model.embedding_head
        self.dropout = nn.Dropout(model.config.dropout)

    def forward(self, batch: PaddedBatch) -> dict[str, Tensor]:
        """The mean loss of each objective."""
        parts, features = batch.parts, batch.features.float()
        projected = self.regions.features((features - self.regions.mean) / self.regions.spread)
        boxes = self.regions.boxes(batch.boxes)
        states = {name: self._encode(part, projected, boxes) for name, part in parts.items()}
        read = {name: states[name].flatten(0, 1)[parts[name].rows] for name in ("xmlm", "mc_mlm", "mc_mrm", "mc_vlm")}

        head = self.word_head
        logits = linear(head.transform(torch.cat([read["xmlm"], read["mc_mlm"]])), head.weight, head.bias)
        xmlm, mc_mlm = logits.split([len(read["xmlm"]), len(read["mc_mlm"])])
        masked = parts["mc_mrm"].targets
        return {
            "xmlm": cross_entropy(xmlm, parts["xmlm"].targets),
            "mc_mlm": cross_entropy(mc_mlm, parts["mc_mlm"].targets),
            "mc_mrm": self.region_head(read["mc_mrm"], features.flatten(0, 1)[masked], batch.classes[masked]).mean(),
            "mc_vlm": binary_cross_entropy_with_logits(
                self.match_head(read["mc_vlm"]), parts["mc_vlm"].targets.float()
            ),
            "contrastive": self._contrast(states["captions"], parts["captions"].present[..., None], states["images"]),
        }

    def _encode(self, part: Padded, projected: Tensor, boxes: Tensor) -> Tensor:
        (count, longest), text, present = part.tokens.shape, self.text, part.present
        hidden = text.norm(text.words(part.tokens) + text.positions.weight[:longest] + text.languages.weight)
        if len(part.images):
            cls, img = self.regions.norm(self.regions.markers).expand(count, -1, -1).split(1, 1)
            regions = self.regions.norm((projected[part.images] * part.visible[..., None] + boxes[part.images]).float())
            hidden = torch.cat([cls[:, :longest], hidden[:, 1:], img, regions], 1)
            present = torch.cat([present, present.new_ones(count, 1 + REGIONS)], 1)
        mask = present[:, None, None] if longest else None
        return self.encoder(self.dropout(hidden), attention_mask=mask).last_hidden_state

    def _contrast(self, captions: Tensor, present: Tensor, images: Tensor) -> Tensor:
        captions = normalize(self.embedding_head.captions((captions * present).sum(1) / present.sum(1)).float())
        images = normalize(self.embedding_head.images(images.mean(1)).float())
        logits, answers = captions @ images.T / self.config.temperature, torch.arange(len(images), device=images.device)
        return (cross_entropy(logits, answers) + cross_entropy(logits.T, answers)) / 2
