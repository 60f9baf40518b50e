"""Kill a run at seeded random moments and compare it with one left alone; then time resuming early and late.

    python tools/kill_test.py --out DIR

It trains on the demo's generated scenes, on two ranks, with dropout on. It exits with 1 if anything differs.
"""

import argparse
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from m3p.demo.pipeline import make_data
from m3p.runs.checkpoints import OPTIMIZER, STATE, Checkpoints, CheckpointState
from m3p.utils.files import PARTIAL, sha256

STEPS_PER_KILL = 12
START_UP_KILLS = 0.2


@dataclass
class Job:
    data: Path
    run: Path
    settings: list[str]

    def start(self, steps: int) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "m3p", "pretrain", "experiment=demo", "model.dropout=0.1", *self.settings]
        command += ["trainer.log_every_n_steps=1", "checkpoint.every_steps=3", "validation.every_steps=20"]
        command += [f"data.root={self.data}", f"run_dir={self.run}", f"trainer.max_steps={steps}"]
        with self.run.with_suffix(".log").open("a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def finish(self, steps: int) -> None:
        if self.start(steps).wait():
            sys.exit(f"The run failed; see {self.run.with_suffix('.log')}.")

    def wait_until(self, process: subprocess.Popen[bytes], condition: Callable[[], bool]) -> None:
        while not condition():
            if process.poll() is not None:
                sys.exit(f"The run ended before it could be killed; see {self.run.with_suffix('.log')}.")
            time.sleep(0.002)

    def saved_step(self) -> int:
        return max((checkpoint.step for checkpoint in Checkpoints(self.run).all()), default=0)

    def log(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]

    def outcome(self) -> dict[str, object]:
        last = Checkpoints(self.run).all()[-1].folder
        return {
            "weights": sha256(last / "model.safetensors"),
            "optimiser": sha256(last / OPTIMIZER),
            "losses": [{key: line[key] for key in line if "loss" in key or key == "step"} for line in self.log()],
        }


def kill_repeatedly(job: Job, kills: int, seed: int) -> Counter[str]:
    """Most kills fall at a random time in the training after a restart's first save; the rest, while it starts up."""
    rng, landed, start_up = random.Random(seed), Counter[str](), 1.0
    for kill in range(1, kills + 1):
        early, moment = rng.random() < START_UP_KILLS, rng.random()
        before, began = job.saved_step(), time.monotonic()
        process = job.start(kills * STEPS_PER_KILL)
        if early:
            time.sleep(moment * start_up)
        else:
            job.wait_until(process, lambda: job.saved_step() > before)  # noqa: B023
            start_up = time.monotonic() - began
            time.sleep(moment * 0.5)
        os.killpg(process.pid, signal.SIGKILL)
        if process.wait() != -signal.SIGKILL:
            sys.exit(f"The run ended before kill {kill}; see {job.run.with_suffix('.log')}.")
        saving = any(job.run.glob(f"checkpoints/.*{PARTIAL}"))
        landed[where := "starting" if early else "saving" if saving else "training"] += 1
        print(f"kill {kill}/{kills}: while {where}; step {job.saved_step()} is saved", flush=True)
    return landed


def seconds_to_first_step(finished: Job, scratch: Path, step: int) -> dict[str, float]:
    """Resume from a checkpoint relabelled as `step`. Being at a step is only a number, so that is a real resume."""
    job = Job(finished.data, shutil.copytree(finished.run, scratch), [*finished.settings, "validation.enabled=false"])
    *older, newest = Checkpoints(job.run).all()
    for checkpoint in older:
        shutil.rmtree(checkpoint.folder)
    folder = newest.folder.rename(newest.folder.with_name(f"step-{step:08d}"))
    CheckpointState.read(folder / STATE).model_copy(update={"step": step}).write(folder / STATE)
    (metrics := job.run / "metrics.jsonl").write_text("")

    began = time.monotonic()
    process = job.start(step + 2)
    job.wait_until(process, lambda: metrics.stat().st_size > 0)
    seconds = time.monotonic() - began
    process.wait()
    first, settings = job.log()[0], json.loads((job.run / "run.json").read_text())["settings"]
    assert first["step"] == step + 1
    shutil.rmtree(scratch)
    step_seconds = (settings["batch"]["pairs"] + settings["batch"]["texts"]) / first["samples_per_second"]
    return {"command_to_first_step": seconds, "loading_first_batch": first["data_wait"] * step_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategy", default="zero2")
    parser.add_argument("--repeats", type=int, default=3, help="of each timing")
    arguments = parser.parse_args()
    out: Path = arguments.out
    if out.exists():
        parser.error(f"{out} exists")

    data, settings = make_data(out / "scenes"), [f"strategy={arguments.strategy}", "trainer.devices=2"]
    calm, killed = Job(data, out / "calm", settings), Job(data, out / "killed", settings)
    landed = kill_repeatedly(killed, arguments.kills, arguments.seed)
    for job in (killed, calm):
        job.finish(arguments.kills * STEPS_PER_KILL)
    identical = {name: value == calm.outcome()[name] for name, value in killed.outcome().items()}

    timings: dict[int, list[dict[str, float]]] = {10: [], 1_000_000: []}
    for step in [*timings] * arguments.repeats:
        timings[step].append(seconds_to_first_step(calm, out / "timed", step))
    medians = {
        step: {name: round(statistics.median(each[name] for each in found), 4) for name in found[0]}
        for step, found in timings.items()
    }
    report = json.dumps({"kills": landed, "identical": identical, "seconds_by_step": medians}, indent=1)
    (out / "report.json").write_text(report + "\n")
    print(report)
    sys.exit(not all(identical.values()))


if __name__ == "__main__":
    main()
