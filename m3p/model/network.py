"""The whole network."""

from torch import Tensor, nn
from torch.nn.functional import gelu

from m3p.model.attention import Layout
from m3p.model.concat import Concatenation
from m3p.model.config import ModelConfig
from m3p.model.embeddings import Embeddings
from m3p.model.encoder import Encoder
from m3p.model.heads import DeepMatchHead, EmbeddingHead, MatchHead, RegionHead, WordHead
from m3p.model.regions_first import RegionsFirstEmbeddings
from m3p.sequences import Sequences


class M3P(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = RegionsFirstEmbeddings(config) if config.regions_first else Embeddings(config)
        self.encoder = Encoder(config)
        self.concatenation = Concatenation(config.concat, config.width) if config.concat else None
        if {"xmlm", "mc_mlm"} & set(config.objectives):
            self.word_head = WordHead(config, self.embeddings.words)
        if "mc_mrm" in config.objectives and config.extractor:
            self.region_head = RegionHead(config, config.extractor)
        if "mc_vlm" in config.objectives:
            self.match_head = _match_head(config)
        if "contrastive" in config.objectives:
            self.embedding_head = EmbeddingHead(config)

    def forward(self, inputs: Sequences, rows: Tensor | None = None) -> Tensor:
        """The final hidden states at `rows` of the packed sequences, or at all of them."""
        hidden, runs, rows = self.embeddings(inputs, rows)
        if self.concatenation is None:
            return self.encoder(hidden, Layout(runs, hidden.device), rows)
        hidden = self.concatenation(hidden, inputs, self.encoder)
        return hidden if rows is None else hidden.index_select(0, rows)


def _match_head(config: ModelConfig) -> nn.Module:
    if config.concat:
        return DeepMatchHead(config.width, config.feed_forward, gelu)
    if config.regions_first:
        return DeepMatchHead(config.width, config.width, Tensor.tanh)
    return MatchHead(config.width)
