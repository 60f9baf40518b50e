"""Regions from a vision backbone: the whole photo, then its patches pooled over a grid. There are no classes."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn.functional import adaptive_avg_pool2d

from m3p.data.samples import Regions
from m3p.ingest.detector import Detector, normalised_pixels
from m3p.inputs.extractor import ExtractorInfo
from m3p.utils.errors import UserError, first_line
from m3p.utils.hardware import default_device, inference_precision
from m3p.utils.pretrained import load_model, load_pretrained

# For each view, the share of the photo that is cut from every side, and whether it is mirrored.
VIEWS = ((0.0, False), (0.1, True), (0.0, True), (0.1, False))


class Grid(Detector[torch.Tensor]):
    """A vision backbone of transformers, which gives 1 + `grid` x `grid` regions for a photo.

    The whole photo's vector is the mean over the first `views` of `VIEWS`. The cells are those of the first alone.
    """

    def __init__(self, model: str, image_size: int, grid: int, views: int = 1) -> None:
        self.device = default_device()
        network, missing = load_model("AutoModel", model, lambda key: key.startswith("pooler."))
        self.network = getattr(network, "vision_model", network).to(self.device)
        self.pooler_is_trained = not missing
        self.processor = load_pretrained("AutoImageProcessor", model)
        self.image_size, self.grid, self.views = image_size, grid, VIEWS[:views]
        cells = [(x, y, x + 1, y + 1) for y in range(grid) for x in range(grid)]
        self.boxes = np.array([(0, 0, grid, grid), *cells]) / grid
        try:
            feature_dim = self.detect([Image.new("RGB", (image_size, image_size))])[0].features.shape[1]
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"{model} gives no patch grid at --image-size {image_size}: {first_line(error)}") from None
        self.info = ExtractorInfo(
            detector="grid",
            # A record that names no views has one.
            options={"model": model, "image_size": image_size, "grid": grid} | ({"views": views} if views > 1 else {}),
            feature_dim=feature_dim,
            num_classes=0,
        )

    def prepare(self, photo: Image.Image) -> torch.Tensor:
        """[views, 3, y, x]."""
        # Squeezed to a square, not cropped to one, so that each cell's box is true to the photo.
        size, mean, std = (self.image_size, self.image_size), self.processor.image_mean, self.processor.image_std
        views = [normalised_pixels(_view(photo, *each), size, mean, std) for each in self.views]
        return torch.from_numpy(np.stack(views))  # torch.stack would start a pool of threads in each worker

    @torch.inference_mode()
    def forward(self, inputs: Sequence[torch.Tensor]) -> list[Regions]:
        pixels = torch.stack([photo.to(self.device) for photo in inputs])
        wholes, patches = zip(*map(self._describe, pixels.unbind(1)), strict=True)
        features = torch.cat([torch.stack(wholes).mean(0)[:, None], self._cells(patches[0])], 1).cpu().numpy()
        return [Regions(rows, self.boxes, np.full(len(rows), -1)) for rows in features]

    def _describe(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """One view of each photo as a vector, [photos, width], and as patches, [photos, width, y, x]."""
        with inference_precision(self.device):
            output = self.network(pixel_values=pixels.contiguous())

        patches = output.last_hidden_state.float()
        if patches.dim() == 3:
            side = self.image_size // self.network.config.patch_size
            patches = patches[:, -side * side :].mT.unflatten(2, (side, side))  # class and register tokens come first
        pooled = output.get("pooler_output") if self.pooler_is_trained else None
        return patches.mean((2, 3)) if pooled is None else pooled.float().flatten(1), patches

    def _cells(self, patches: torch.Tensor) -> torch.Tensor:
        """[photos, width, y, x] to [photos, cells, width]."""
        if not getattr(self.network, "use_head", False):
            return adaptive_avg_pool2d(patches, self.grid).flatten(2).mT
        # SigLIP's attention head maps patches into another space. Cells go through it too, to match the whole photo.
        rows = patches.tensor_split(self.grid, 2)
        cells = [cell.flatten(2).mT for row in rows for cell in row.tensor_split(self.grid, 3)]
        with inference_precision(self.device):
            return torch.stack([self.network.head(cell) for cell in cells], 1).float()


def _view(photo: Image.Image, margin: float, mirrored: bool) -> Image.Image:
    if margin:
        x, y = (int(margin * side) for side in photo.size)
        photo = ImageOps.crop(photo, (x, y, x, y))
    return ImageOps.mirror(photo) if mirrored else photo
