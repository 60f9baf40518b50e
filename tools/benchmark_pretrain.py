"""`m3p pretrain experiment=paper` beside the bare step of tools/benchmark.py, on the same batches.

    python tools/benchmark_pretrain.py batch.pairs=8 batch.texts=8 --json FILE

The data is generated and the weights are random, so it downloads nothing. The real command runs first, in a process
of its own and with its own `batch.per_device`. On a GPU the default batch is one rank's share of the paper's on eight.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from m3p.config.compose import load_settings
from m3p.runs.record import METRICS, RECORD, RunRecord, read_metrics
from m3p.training.initial import encoding_of, initial_model
from m3p.training.plan import BatchPlan
from m3p.training.setup import Experiment
from m3p.utils.hardware import default_device, tune_cpu
from tools.speed.corpus import all_generated
from tools.speed.figures import publish, summarise
from tools.speed.samples import PAPER
from tools.speed.sides import tuned_side

IMAGES = 500
# A GPU is timed over its usual logging interval, and for longer than the loader's queue lasts.
PAIRS, STEPS_A_ROUND, ROUNDS = ({"cpu": cpu, "cuda": cuda} for cpu, cuda in ((8, 128), (1, 20), (7, 3)))
WARM_UP_ROUNDS = 2


def command_rounds(overrides: Sequence[str], run_dir: Path, count: int) -> list[float]:
    """Seconds from one line of the metrics to the next, which covers all that the loop does."""
    process, times = subprocess.Popen([sys.executable, "-m", "m3p", "pretrain", *overrides]), list[float]()
    try:
        while len(times) <= count:
            if process.poll() is not None:
                sys.exit("m3p pretrain stopped early.")
            lines = sum(path.read_bytes().count(b"\n") for path in run_dir.glob(METRICS))
            times += [time.perf_counter()] * (lines - len(times))
            time.sleep(0.005)
    finally:
        process.kill()
        process.wait()
    return [later - earlier for earlier, later in pairwise(times[: count + 1])]


def bare_steps(overrides: Sequence[str], per_device: int, count: int) -> list[float]:
    """Seconds for each of the run's first steps, with each micro-batch's contrastive loss among its own pairs."""
    experiment = Experiment.open(settings := load_settings("pretrain", overrides))
    corpus, objectives = experiment.corpus, experiment.objectives
    model, tokenizer, *_ = initial_model(settings, corpus, objectives)
    if settings.trainer.compile:
        model.compile_kernels()
    side, plan = tuned_side(model, objectives, default_device()), BatchPlan.fitting(corpus.batch_sizes, 1, per_device)
    build = corpus.training(encoding_of(model.config, tokenizer))
    return [
        side.step(*(side.load(build(plan.positions(step, 0, index))) for index in range(plan.micro_steps)))
        for step in range(count)
    ]


def compare(overrides: Sequence[str], rounds: int) -> dict[str, Any]:
    kind = default_device().type
    every, count = STEPS_A_ROUND[kind], WARM_UP_ROUNDS + rounds
    with TemporaryDirectory() as scratch:
        root, run_dir = all_generated(PAPER, IMAGES, Path(scratch, "data")), Path(scratch, "run")
        shape = [f"model.{name}={getattr(PAPER, name)}" for name in ("layers", "width", "heads")]
        batch = [f"batch.{name}={PAIRS[kind]}" for name in ("pairs", "texts")]
        fixed = ["validation.enabled=false", "trainer.devices=1", f"trainer.log_every_n_steps={every}"]
        settings = ["experiment=paper", "model=scratch", *shape, *batch, *overrides, *fixed]
        settings += [f"data.root={root}", f"run_dir={run_dir}"]
        command = command_rounds(settings, run_dir, count)
        lines, per_device = read_metrics(run_dir)[: count + 1], RunRecord.read(run_dir / RECORD).starts[0].per_device
        assert per_device is not None
        steps = bare_steps(settings, per_device, lines[-1]["step"])
    bare = [sum(steps[earlier["step"] : later["step"]]) for earlier, later in pairwise(lines)]
    command, bare = command[WARM_UP_ROUNDS:], bare[WARM_UP_ROUNDS:]
    ratios = [whole / alone for whole, alone in zip(command, bare, strict=True)]
    return {
        "time_ratio": median(ratios),
        "time_ratios": summarise(ratios),
        "data_wait": fmean(line["data_wait"] for line in lines[-rounds:]),
        "per_device": per_device,
        "command_seconds": summarise([each / every for each in command]),
        "bare_seconds": summarise([each / every for each in bare]),
        "settings": [*batch, *overrides],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--rounds", type=int, default=ROUNDS[default_device().type], help="default: %(default)s")
    parser.add_argument("--json", metavar="FILE", type=Path)
    arguments = parser.parse_args()
    tune_cpu()
    publish(compare(arguments.overrides, arguments.rounds), arguments.json)


if __name__ == "__main__":
    main()
