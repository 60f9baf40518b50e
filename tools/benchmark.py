"""Whole optimiser steps at the paper's shape: m3p beside a padded transformers baseline, eager and compiled, in turns.

    python tools/benchmark.py --json FILE

It takes the GPU if there is one, and downloads nothing. Samples are generated.
"""

import argparse
import ctypes
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from tqdm import tqdm

from m3p.data.builder import BatchBuilder
from m3p.data.collate import MicroBatch
from m3p.inputs.sequences import to_device
from m3p.model.config import ModelConfig
from m3p.objectives.registry import build_objectives
from m3p.training.flops import FlopCounter, measure_peak
from m3p.training.initial import build_model
from m3p.utils.hardware import default_device, device_name, has_bf16, inference_precision, tune_cpu
from tools.speed.figures import publish, summarise
from tools.speed.samples import FULL_LENGTH, PAPER, generated_batches, paper_settings
from tools.speed.sides import Side, baseline_sides, tuned_side

# With more pairs, the baseline's activations would not fit beside both sides' weights in 24 GB, or on an 80 GB card.
PAIRS, ROUNDS, WARM_UP = ({"cpu": cpu, "cuda": cuda} for cpu, cuda in ((10, 96), (7, 20), (2, 4)))
LOSS_TOLERANCE = 0.01
PEAK_SIZE = 4096  # on a CPU: long enough to run at the clock speed that a step does
SPACING = 1024  # between the positions of two batches


def batch_of(build: BatchBuilder, number: int, size: int) -> MicroBatch:
    return build(dict.fromkeys(build.streams, range(number * SPACING, number * SPACING + size)))


def release_freed_memory() -> None:
    """`tune_cpu` keeps it, and the heaps of three sides in two cases would outgrow 24 GB."""
    ctypes.CDLL(None).malloc_trim(0)


@torch.no_grad()
def check_parity(sides: dict[str, Side], batch: MicroBatch) -> None:
    """The ratio means nothing unless m3p and the baseline compute the same losses."""
    found = []
    for side in (sides["eager"], sides["m3p"]):
        side.model.eval()
        with inference_precision(side.device):
            found.append(side.losses(to_device(side.load(batch), side.device)))
        side.model.train()
    torch.testing.assert_close(*found, rtol=LOSS_TOLERANCE, atol=0, check_dtype=False)


@dataclass
class Comparison:
    """The sides, and how they are measured."""

    sides: dict[str, Side]
    count_flops: FlopCounter
    rounds: int
    dtype: torch.dtype

    def measure(self, build: BatchBuilder, pairs: int, memory: bool) -> dict[str, Any]:
        sides, device = self.sides, self.sides["m3p"].device
        release_freed_memory()
        # On larger batches, so that no timed step has to grow the heap, which a long run soon stops doing.
        for number in tqdm(range(WARM_UP[device.type]), "warm up"):
            batch = batch_of(build, self.rounds + 1 + number, pairs + 1)
            for side in sides.values():
                side.step(side.load(batch))

        seconds: dict[str, list[float]] = {name: [] for name in sides}
        flops, peak_flops, names = [], [], list(sides)
        for number in tqdm(range(1, self.rounds + 1), "rounds"):
            batch = batch_of(build, number, pairs)  # new lengths each time, as in training
            flops.append(self.count_flops(batch))
            for name in names[number % len(names) :] + names[: number % len(names)]:
                seconds[name].append(sides[name].step(sides[name].load(batch)))
            peak_flops.append(measure_peak(device, self.dtype, PEAK_SIZE))

        peaks, batch = {}, batch_of(build, 0, pairs)
        for name, side in tqdm(sides.items(), "memory") if memory else ():  # last, as profiling fragments the heap
            release_freed_memory()
            peaks[name] = side.peak_bytes(side.load(batch))
        return {"pairs": pairs, **_figures(seconds, flops, peak_flops, peaks)}


def _figures(
    seconds: dict[str, list[float]], flops: list[float], peak_flops: list[float], peak_bytes: dict[str, int]
) -> dict[str, Any]:
    speedups = {
        name: [theirs / ours for theirs, ours in zip(seconds[name], seconds["m3p"], strict=True)]
        for name in seconds.keys() - {"m3p"}
    }
    faster = min(speedups, key=lambda name: median(speedups[name]))
    shares = {
        name: [work / taken / median(peak_flops) for work, taken in zip(flops, its, strict=True)]
        for name, its in seconds.items()
    }
    sides = {
        name: {
            "seconds": summarise(seconds[name]),
            "share": summarise(shares[name]),
            "peak_bytes": peak_bytes.get(name),
        }
        for name in seconds
    }
    return {
        "speedup": median(speedups[faster]),
        **{f"speedup_over_{name}": median(speedups[name]) for name in sorted(speedups)},
        "share_of_peak": median(shares["m3p"]),
        "memory_ratio": peak_bytes["m3p"] / peak_bytes[faster] if peak_bytes else None,
        "faster_baseline": faster,
        "speedups": summarise(speedups[faster]),
        "peak_flops": summarise(peak_flops),
        "useful_flops": median(flops),
        "baseline": sides[faster],
        **sides,
    }


def compare(config: ModelConfig, pairs: int, rounds: int, compiled: bool, device: torch.device) -> dict[str, Any]:
    torch.manual_seed(0)
    # Negatives come from within the batch, so that it reads no further image.
    objectives = build_objectives(paper_settings(f"data.negative_group={4 if pairs % 4 == 0 else max(pairs, 2)}"))
    model, dtype = build_model(config, objectives), torch.bfloat16 if has_bf16(device) else torch.float32
    tuned = tuned_side(model, objectives, device)
    sides = {**baseline_sides(model, tuned), "m3p": tuned}
    if compiled:
        model.compile_kernels()
    else:
        del sides["compiled"]
    short, full = (generated_batches(config, objectives, tokens) for tokens in (None, FULL_LENGTH))
    check_parity(sides, batch_of(short, 0, 4))

    comparison = Comparison(sides, FlopCounter(model, objectives), rounds, dtype)
    # Fewer pairs, for about as many tokens. First, so that nothing runs on the heap that profiling has fragmented.
    full_length = comparison.measure(full, max(2, pairs * 2 // 3), memory=False)
    return {
        **comparison.measure(short, pairs, memory=True),
        "full_length_text": full_length,
        "setting": {
            "device": device_name(device),
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "precision": str(dtype).removeprefix("torch."),
            "rounds": rounds,
            "compiled": compiled,
            "attention_dropout": config.attention_dropout,
        },
    }


def main() -> None:
    device = default_device()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--json", metavar="FILE", type=Path)
    add("--pairs", type=int, default=PAIRS[device.type], help="and as many texts, a step (default: %(default)s)")
    add("--rounds", type=int, default=ROUNDS[device.type], help="default: %(default)s")
    add("--attention-dropout", type=float, default=PAPER.attention_dropout, help="on all sides (default: %(default)s)")
    add("--no-compile", action="store_true", help="as trainer.compile=false, beside the eager baseline alone")
    arguments = parser.parse_args()

    tune_cpu()  # for the process, so for all sides
    config = replace(PAPER, attention_dropout=arguments.attention_dropout)
    publish(compare(config, arguments.pairs, arguments.rounds, not arguments.no_compile, device), arguments.json)


if __name__ == "__main__":
    main()
