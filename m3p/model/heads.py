"""The heads that several objectives share or that inference uses. Each sees only the positions that it reads."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, normalize

from m3p.inputs.extractor import ExtractorInfo
from m3p.model.compiling import Compiler, mark_rows_dynamic
from m3p.model.config import ModelConfig
from m3p.model.embeddings import random_table
from m3p.model.fusion import pool
from m3p.model.kernels import cuda
from m3p.model.layers import layer_norm
from m3p.model.precision import compute_dtype, full_precision
from m3p.model.vocabulary_loss import vocabulary_loss


class Transform(nn.Module):
    """BERT's dense layer, GELU and norm before a prediction."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.width, config.width, config.architecture.bias)
        self.norm = layer_norm(config)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(gelu(self.dense(hidden)))


class WordHead(nn.Module):
    """The masked language modelling head."""

    def __init__(self, config: ModelConfig, words: nn.Embedding) -> None:
        super().__init__()
        self.transform = Transform(config)
        # Held as a parameter of this module even when tied, so that ZeRO 3 gathers it for the call.
        self.weight = words.weight if config.tied_words else nn.Parameter(random_table(config.vocabulary, config.width))
        self.bias = nn.Parameter(torch.zeros(config.vocabulary))
        self._compiled: Callable[..., Tensor] | None = None

    def compile_loss(self, compiler: Compiler) -> None:
        """For training on CUDA, where the sliced loss would launch hundreds of small kernels."""
        self._compiled = compiler(cuda.vocabulary_loss)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """[predictions, width] and token ids to the cross-entropy of each prediction."""
        hidden = self.transform(hidden)
        if hidden.is_cpu or self._compiled is None or not self.training or len(hidden) < 2:
            return vocabulary_loss(hidden, self.weight, self.bias, targets)
        hidden = hidden.to(compute_dtype(self.weight))
        mark_rows_dynamic(hidden, targets)
        return self._compiled(hidden, self.weight, self.bias, targets)

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(self.transform(hidden), self.weight, self.bias)


class MatchHead(nn.Linear):
    """From a pair's first state, [pairs, width], the logit that caption and image match."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)

    def forward(self, input: Tensor) -> Tensor:
        # In fp32, as bf16 has so few values that retrieval scores would tie.
        with full_precision(input.device):
            return (input.float() * self.weight.float()).sum(1) + self.bias.float()


class DeepMatchHead(nn.Module):
    """The same after a hidden layer. Without one, a concatenation's halves would each add a score of their own."""

    def __init__(self, width: int, hidden_width: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.hidden, self.activation, self.logit = nn.Linear(width, hidden_width), activation, MatchHead(hidden_width)

    def forward(self, input: Tensor) -> Tensor:
        return self.logit(self.activation(self.hidden(input)))


def match_head(config: ModelConfig) -> nn.Module:
    """The matching head that suits this kind of model."""
    if config.concat:
        return DeepMatchHead(config.width, config.feed_forward, gelu)
    if config.regions_first:
        return DeepMatchHead(config.width, config.width, Tensor.tanh)
    return MatchHead(config.width)


def _identity(width: int) -> nn.Linear:
    """So that an encoder whose mean states are already sentence embeddings starts with those."""
    nn.init.eye_((projection := nn.Linear(width, width)).weight)
    nn.init.zeros_(projection.bias)
    return projection


class EmbeddingHead(nn.Module):
    """A caption's or an image's mean state, as a unit vector in the space they share."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.captions, self.images = _identity(config.width), _identity(config.width)

    def forward(self, hidden: Tensor, owners: Tensor, captions: int, images: int = 0) -> Tensor:
        """[states, width] to [captions + images, width]. `owners` gives each state's embedding, captions first."""
        means = pool(hidden, owners, captions + images, "mean").to(hidden.dtype)
        return normalize(torch.cat([self.captions(means[:captions]), self.images(means[captions:])]).float())


class DirectEmbeddingHead(nn.Module):
    """The same for a caption. An image's embedding is a linear map of its regions, which skips the encoder.

    It reads the whole-photo vector where the extractor gives one, and otherwise the mean of the regions.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.extractor is not None
        self._extractor, features = config.extractor, config.extractor.feature_dim
        self.captions, self.regions = _identity(config.width), nn.Linear(features, config.width)
        # Measured once, and not trained.
        self.mean = nn.Parameter(torch.zeros(features), requires_grad=False)
        self.spread = nn.Parameter(torch.ones(1), requires_grad=False)
        if config.hubness:  # as vectors and not as embeddings, so that they are right at every step
            self.reference_images = nn.Parameter(torch.zeros(config.hubness.images, features), requires_grad=False)

    @torch.no_grad()
    def standardise(self, images: Sequence[Tensor]) -> None:
        """By some training images, each [regions, feature_dim]."""
        pooled = torch.stack([image_vector(each, self._extractor) for each in images])
        self.mean.copy_(pooled.mean(0))
        self.spread.fill_((pooled - self.mean).square().mean().sqrt().item() or 1)

    def forward(
        self, hidden: Tensor, owners: Tensor, captions: int, images: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """To [captions + images, width]. `images` is [regions, feature_dim], and each image's start and stop there."""
        features, bounds = images or (self.mean[None][:0], owners.new_empty(0, 2))
        features = features.view(len(features), self.regions.in_features)
        whole_photo = self._extractor.has_whole_photo
        of_images = self._project(features.index_select(0, bounds[:, 0]) if whole_photo else _means(features, bounds))
        of_captions = self.captions(pool(hidden, owners, captions, "mean").to(self.regions.weight.dtype))
        return normalize(torch.cat([of_captions, of_images]).float())

    def embed_reference_images(self) -> Tensor:
        """Unit vectors, as [config.hubness.images, width]."""
        return normalize(self._project(self.reference_images).float())

    def _project(self, vectors: Tensor) -> Tensor:
        return self.regions(((vectors.float() - self.mean) / self.spread).to(self.regions.weight.dtype))


def image_vector(features: Tensor, extractor: ExtractorInfo) -> Tensor:
    """What the direct embedding reads of one image's [regions, feature_dim]."""
    return features[0].clone() if extractor.has_whole_photo else features.mean(0)


def _means(rows: Tensor, bounds: Tensor) -> Tensor:
    """The mean of the rows from each start to its stop. Two spans are either the same or apart."""
    segments = bounds.new_zeros(len(rows) + 1).index_fill(0, bounds.flatten(), 1).cumsum(0)[:-1]
    return pool(rows, segments, bounds.numel() + 1, "mean").index_select(0, segments[bounds[:, 0]])


def embedding_head(config: ModelConfig) -> nn.Module:
    """The embedding head that `config.image_embedding` asks for."""
    return DirectEmbeddingHead(config) if config.direct_images else EmbeddingHead(config)


class StoredHead(nn.Module):
    """The weights of any other head, such as that of a user's objective. Loading a model never imports its class."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, weight in weights.items():
            *path, last = name.split(".")
            module: nn.Module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = module.get_submodule(part)
            module.register_parameter(last, nn.Parameter(weight.clone(), requires_grad=False))
