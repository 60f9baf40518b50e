"""The speed and memory of extracting regions, with generated photos and random weights.

    python tools/benchmark_extract.py --detector detr --photos 1024 --json FILE
    python tools/benchmark_extract.py --detector grid --tiny --photos 34 --megapixels 48

`detr` has the shape of DETR-ResNet-50 at 800 pixels, and `grid` that of DINOv2-small at 224: m3p extract's defaults.
"""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import transformers
from PIL import Image

from m3p.cli.extract import DEFAULTS
from m3p.ingest.decoding import open_photo
from m3p.ingest.detector import Detector, load_detector
from m3p.ingest.extract import Extraction
from m3p.utils.cores import usable_cores
from m3p.utils.hardware import default_device, device_name
from tools.resident_memory import resident_memory
from tools.speed.figures import publish

BATCH, DETECTOR_ROUNDS = 16, 3


def measure_extract(
    detector: str = "detr", photos: int = 1024, megapixels: float = 0.3, tiny: bool = False
) -> dict[str, Any]:
    """Extract from JPEGs on the default device. `tiny` shrinks the network, so that decoding is all that counts.

    `share_of_detector` is the speed over that of the network alone on prepared photos: 1 if it never waits.
    """
    with TemporaryDirectory() as temporary:
        root = Path(temporary)
        network, photo = (
            _random_detector(detector, tiny, root / "model"),
            _generate(root / "photos", photos, megapixels),
        )
        batch = [network.prepare(open_photo(photo))] * BATCH
        network.detect(batch)  # warms up the kernels

        started, cpu_started, main_started = time.perf_counter(), time.process_time(), time.thread_time()
        with resident_memory() as memory:
            manifest = Extraction(photo.parent, root / "regions", BATCH).run(network)
        seconds = time.perf_counter() - started
        main_share = (time.thread_time() - main_started) / (time.process_time() - cpu_started)
        assert manifest is not None

        started = time.perf_counter()
        for _ in range(DETECTOR_ROUNDS):
            network.detect(batch)
        alone = DETECTOR_ROUNDS * BATCH / (time.perf_counter() - started)
    return {
        "device": device_name(default_device()),
        "cores": usable_cores(),
        "photos": manifest.images,
        "photos_per_second": manifest.images / seconds,
        "detector_photos_per_second": alone,
        "share_of_detector": manifest.images / seconds / alone,
        "main_thread_share_of_cpu": main_share,
        **memory,
    }


def _generate(folder: Path, photos: int, megapixels: float) -> Path:
    """Hard links to one 4:3 photo of smooth noise, which is returned. Each is decoded on its own all the same."""
    folder.mkdir()
    height = round((megapixels * 1e6 * 3 / 4) ** 0.5)
    noise = np.random.default_rng(0).integers(256, size=(height // 8, height // 6, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((height * 4 // 3, height)).save(first := folder / "0.jpg", quality=85)
    for number in range(1, photos):
        (folder / f"{number}.jpg").hardlink_to(first)
    return first


def _random_detector(kind: str, tiny: bool, folder: Path) -> Detector:
    options = DEFAULTS[kind] | {"model": str(folder)}
    if kind == "grid":
        layers, width = (1, 12) if tiny else (12, 384)
        config = transformers.Dinov2Config(hidden_size=width, num_hidden_layers=layers, num_attention_heads=6)
        model = transformers.Dinov2Model(config)
    else:
        small_backbone = {"embedding_size": 4, "hidden_sizes": [8] * 4, "depths": [1] * 4} if tiny else {}
        small = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1} if tiny else {}
        backbone = transformers.ResNetConfig(out_features=["stage4"], **small_backbone)
        model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **small))
        options |= {"image_size": 96} if tiny else {}
    model.save_pretrained(folder)
    transformers.ViTImageProcessor().save_pretrained(folder)  # only its mean and standard deviation are used
    return load_detector(kind, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--detector", choices=("detr", "grid"), default="detr", help="default: %(default)s")
    parser.add_argument("--photos", type=int, default=1024, help="default: %(default)s")
    parser.add_argument("--megapixels", type=float, default=0.3, help="of each photo (default: %(default)s)")
    parser.add_argument("--tiny", action="store_true", help="shrink the network, to measure the rest")
    parser.add_argument("--json", metavar="FILE", type=Path)
    arguments = parser.parse_args()
    publish(measure_extract(arguments.detector, arguments.photos, arguments.megapixels, arguments.tiny), arguments.json)


if __name__ == "__main__":
    main()
