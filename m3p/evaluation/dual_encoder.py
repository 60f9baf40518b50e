"""A CLIP or SigLIP style model of transformers, as a baseline. It embeds the photos themselves, not their regions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from m3p.distributed.context import DistributedContext
from m3p.retrieval.matrices import ScoreMatrix
from m3p.retrieval.ranking import Scores
from m3p.retrieval.task import Fold, Scored, captions_of
from m3p.utils.errors import UserError
from m3p.utils.hardware import inference_precision
from m3p.utils.pretrained import load_model, load_pretrained

CAPTIONS_AT_ONCE = 64
# These were trained on lower case, padded in full and with no attention mask. They read the last position.
SIGLIP_TYPES = ("siglip", "siglip2")

Inputs = Mapping[str, Tensor]


class DualEncoder:
    """The model, with its work shared among the ranks. All ranks must make the same calls."""

    def __init__(self, name: str, distributed: DistributedContext) -> None:
        import transformers

        config = load_pretrained("AutoConfig", name)
        kind = transformers.MODEL_MAPPING.get(type(config), None)
        if not (hasattr(kind, "get_text_features") and hasattr(kind, "get_image_features")):
            raise UserError(
                f"{name} is a {config.model_type}, which does not embed both captions and photos as CLIP and SigLIP "
                f"do. To train a text encoder for that, run m3p finetune init={name}."
            )
        self._distributed, self._is_siglip = distributed, config.model_type in SIGLIP_TYPES
        self._pixels = load_pretrained("AutoImageProcessor", name)
        self._tokenizer = load_pretrained("AutoTokenizer", name)
        self._model = load_model("AutoModel", name, lambda key: False)[0].to(distributed.device)
        self._positions = min(config.get_text_config().max_position_embeddings, self._tokenizer.model_max_length)

    def prepare(self, photo: Image.Image) -> Inputs:
        """As the model's own processor does."""
        return self._pixels([photo], return_tensors="pt")

    def embed_photos(self, batches: Iterable[Mapping[int, Inputs]]) -> dict[int, Tensor]:
        """Unit vectors by image number, of all the ranks' batches of prepared photos."""
        own = {}
        with self._distributed.together():
            for batch in batches:
                inputs = {key: torch.cat([each[key] for each in batch.values()]) for key in next(iter(batch.values()))}
                own[tuple(batch)] = self._embed(self._model.get_image_features, inputs)
        return self._gather(own)

    def score(self, language: str, fold: Fold, photos: Mapping[int, Tensor], new_images: int) -> Scored:
        """The cosine of each of a fold's captions with each of its photos."""
        texts, image_of_caption = captions_of(fold)
        shown = [text.lower() for text in texts] if self._is_siglip else texts
        cut = sum(len(tokens) > self._positions for tokens in self._tokenizer(shown).input_ids)
        encoded = list(map(tuple, self._tokenizer(shown, truncation=True, max_length=self._positions).input_ids))
        # Equal captions share a row, so that rounding never breaks their tie.
        distinct = sorted(set(encoded), key=lambda tokens: (len(tokens), tokens))
        rows = {tokens: row for row, tokens in enumerate(distinct)}
        cosines = self._embed_captions(distinct, language) @ torch.stack([photos[image] for image in fold]).T
        matrix = ScoreMatrix(cosines.numpy(), np.array([rows[each] for each in encoded]), np.arange(len(fold)))
        scores = Scores(matrix, matrix.transpose(), matrix, len(distinct))
        return Scored(scores, texts, image_of_caption, new_images, cut)

    def _embed_captions(self, captions: Sequence[tuple[int, ...]], language: str) -> Tensor:
        ranks, own = self._distributed, {}
        options = {"padding": "max_length", "max_length": self._positions} if self._is_siglip else {}
        starts = range(0, len(captions), CAPTIONS_AT_ONCE)[ranks.rank :: ranks.world_size]
        label = f"embed captions {language}"
        for start in tqdm(starts, label, unit="chunk", delay=2, mininterval=2, leave=False, disable=not ranks.is_main):
            chunk = list(map(list, captions[start : start + CAPTIONS_AT_ONCE]))
            inputs = self._tokenizer.pad(
                {"input_ids": chunk}, return_attention_mask=not self._is_siglip, return_tensors="pt", **options
            )
            own[tuple(range(start, start + len(chunk)))] = self._embed(self._model.get_text_features, inputs)
        found = self._gather(own)
        return torch.stack([found[row] for row in range(len(captions))])

    @torch.no_grad()
    def _embed(self, features: Callable[..., Any], inputs: Inputs) -> Tensor:
        device = self._distributed.device
        with inference_precision(device):
            embeddings = features(**{key: each.to(device) for key, each in inputs.items()}).pooler_output
        if embeddings.dim() != 2:
            raise UserError(f"{type(self._model).__name__} gives no single embedding for a caption or a photo.")
        return normalize(embeddings.float()).cpu()

    def _gather(self, own: dict[tuple[int, ...], Tensor]) -> dict[int, Tensor]:
        """From each rank's batches, by their rows' numbers, to all the rows."""
        return {
            number: row
            for batches in self._distributed.gather(own)
            for numbers, batch in batches.items()
            for number, row in zip(numbers, batch, strict=True)
        }
