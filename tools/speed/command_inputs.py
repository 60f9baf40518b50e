"""Generated input for every command, in the layouts that users bring."""

import json
import random
from itertools import combinations
from pathlib import Path

import torch

from m3p.demo.pipeline import generate
from m3p.demo.scenes import COLOURS, PLACES, SHAPES
from m3p.model.importers.authors import LAYER_MODULES, MODULES
from tools.benchmark_prepare import dump, sentences, write_lines


def write_inputs(folder: Path, photos: int) -> None:
    """`photos` scenes with their captions, a twentieth as many in a dump, and 20 times as many lines of text."""
    generate(folder, {"train": photos * 8 // 10, "val": photos // 10, "test": photos // 10})
    rows = list(map(json.loads, (folder / "sources/captions.jsonl").read_text().splitlines()))
    _write_caption_layouts(folder, [row for row in rows if row["language"] == "en"])
    write_lines(folder / "dump.tsv", dump(photos // 20))
    lines = list(sentences(20 * photos))
    write_lines(folder / "text.fr", lines)
    write_lines(folder / "text.it", (line[::-1] for line in lines))
    write_lines(folder / "en-it.txt", (" ".join(line.split()[:2]) for line in lines))
    write_lines(folder / "corpus.txt", [*lines, *(row["caption"] for row in rows)])
    rng = random.Random(0)
    write_lines(
        folder / "pairs.txt", (f"{a} {b} {rng.random()}" for a, b in combinations([*COLOURS, *SHAPES, *PLACES], 2))
    )


def _write_caption_layouts(folder: Path, rows: list[dict[str, str]]) -> None:
    """Five captions a photo: Karpathy's file, IGLUE's, and Multi30K's repository."""
    images = [{"filename": r["image"], "split": r["split"], "sentences": [{"raw": r["caption"]}] * 5} for r in rows]
    (folder / "karpathy.json").write_text(
        json.dumps({"images": [each | {"cocoid": n} for n, each in enumerate(images)]})
    )
    write_lines(
        folder / "ja.jsonl", (json.dumps({"img_path": r["image"], "sentences": [r["caption"]] * 5}) for r in rows)
    )
    for part in ("image_splits", "raw"):
        (folder / "multi30k/data/task2" / part).mkdir(parents=True)
    for split, stem in (("train", "train"), ("val", "val"), ("test", "test_2016")):
        its = [row for row in rows if row["split"] == split]
        write_lines(folder / f"multi30k/data/task2/image_splits/{stem}_images.txt", (row["image"] for row in its))
        for number in range(1, 6):
            write_lines(folder / f"multi30k/data/task2/raw/{stem}.{number}.en", (row["caption"] for row in its))


def write_authors_checkpoint(path: Path, layers: int, width: int) -> None:
    """With random weights, for XLM-R's vocabulary."""
    ours = {
        **dict.fromkeys(["region_norm", "norm", "attention_norm", "output_norm"], (width,)),
        **dict.fromkeys(["qkv", "attention_out", "hidden"], (width, width)),
        "words": (250_002, width),
        "positions": (514, width),
        "features": (width, 2048),
        "boxes": (width, 5),
        "expand": (4 * width, width),
        "contract": (width, 4 * width),
        "logit": (1, width),
    }
    weights = {}
    for name, theirs in (MODULES | LAYER_MODULES).items():
        shape = ours[part := name.rpartition(".")[2]]
        for module in {each.format(layer) for each in theirs.split() for layer in range(layers)}:
            weights[f"{module}.weight"] = torch.randn(shape)
            if part not in ("words", "positions"):
                weights[f"{module}.bias"] = torch.randn(shape[0])
    torch.save({"model": weights, "params": {"emb_dim": width, "n_layers": layers, "n_heads": 4}}, path)
