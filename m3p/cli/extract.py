"""m3p extract"""

import argparse
from math import isqrt
from pathlib import Path
from typing import TYPE_CHECKING

from m3p.cli.options import Verbs, add_verb, positive, share, up_to
from m3p.ingest.limits import LONGEST_SIDE, MOST_REGIONS, MOST_VIEWS
from m3p.utils.errors import UserError

if TYPE_CHECKING:
    from m3p.ingest.detector import Detector

DEFAULTS: dict[str, dict[str, str | int | None]] = {
    "detectron2": {"model": "COCO-Detection/faster_rcnn_R_101_C4_3x.yaml", "weights": None, "max_regions": 36},
    "detr": {"model": "facebook/detr-resnet-50", "image_size": 800, "max_regions": 36},
    "grid": {"model": "facebook/dinov2-small", "image_size": 224, "grid": 3, "views": 1},
    "shapes": {},
}


def _default(option: str) -> str:
    return "; ".join(f"{name}: {options[option]}" for name, options in DEFAULTS.items() if option in options)


def add_to(verbs: Verbs) -> None:
    add = add_verb(verbs, "extract", "turn photos into region shards; the same command resumes", run).add_argument
    add(
        "images",
        metavar="IMAGES",
        type=Path,
        help="a folder of photos, or of .tar or .parquet shards of them, at any depth",
    )
    add("--out", metavar="REGIONS", type=Path, required=True)
    add("--detector", choices=DEFAULTS, default="detr", help="shapes is for the demo's scenes (default: detr)")
    add("--model", help=f"hub name or folder; for detectron2, a config file or its zoo name ({_default('model')})")
    add("--weights", metavar="FILE", help="for detectron2: .pkl, .pth or .safetensors (default: the model zoo's)")
    add("--image-size", type=up_to(LONGEST_SIDE), help=f"the longer side in pixels ({_default('image_size')})")
    add("--max-regions", type=up_to(MOST_REGIONS), help=f"regions kept for each photo ({_default('max_regions')})")
    add("--grid", type=up_to(isqrt(MOST_REGIONS - 1)), help=f"cells along each side ({_default('grid')})")
    add("--views", type=up_to(MOST_VIEWS), help=f"crops and mirror images to average over ({_default('views')})")
    add("--batch-size", type=positive, default=16, help="default: %(default)s")
    add("--shard-size", type=positive, default=512, help="photos in a shard (default: %(default)s)")
    add("--parts", type=positive, default=1, help="how many processes share the work")
    add("--part", type=int, default=0, help="which of them this is, counted from 0")
    add("--max-broken", type=share, default=0.01, help="the share of photos that may be broken (default: %(default)s)")


def _detector(arguments: argparse.Namespace) -> "Detector":
    defaults = DEFAULTS[arguments.detector]
    given = {key: value for options in DEFAULTS.values() for key in options if (value := getattr(arguments, key))}
    if misplaced := given.keys() - defaults.keys():
        raise UserError(f"--{min(misplaced).replace('_', '-')} does not apply to --detector {arguments.detector}.")

    from m3p.ingest.detector import load_detector

    return load_detector(arguments.detector, defaults | given)


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.part < arguments.parts:
        raise UserError(f"--part must be from 0 to {arguments.parts - 1}, as --parts is {arguments.parts}.")
    if not arguments.images.is_dir():
        raise UserError(f"{arguments.images} is not a folder.")

    from m3p.ingest.extract import Extraction

    manifest = Extraction(
        arguments.images,
        arguments.out,
        batch_size=arguments.batch_size,
        shard_size=arguments.shard_size,
        part=arguments.part,
        parts=arguments.parts,
        max_broken=arguments.max_broken,
    ).run(_detector(arguments))
    if manifest is None:
        print(f"Part {arguments.part} is done. The last part to finish completes {arguments.out}.")
        return
    print(f"{arguments.out}: {manifest.images:,} images from {manifest.extractor}.")
    if not manifest.extractor.num_classes:
        print("These regions have no classes, so MC-MRM will only regress their features.")
