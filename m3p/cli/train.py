"""m3p pretrain and m3p finetune, which differ only in their configs."""

import argparse
import json
import os
import signal
import sys
from typing import TYPE_CHECKING

from m3p.cli.options import Verbs, add_verb
from m3p.distributed.launcher import run_ranks
from m3p.distributed.preemption import IN_SWEEP, PREEMPTION_SIGNALS, STOPPED, StopRequest, ignore_preemption, requeue
from m3p.distributed.ranks import RankInfo, assigned_rank
from m3p.utils.errors import UserError
from m3p.utils.imports import heavy_imports

if TYPE_CHECKING:
    from m3p.utils.hardware import Accelerator

VERBS = {
    "pretrain": ("pretrain a model", "experiment=paper"),
    "finetune": ("fine-tune a model for retrieval", "experiment=multi30k_all init=MODEL"),
}


def add_to(verbs: Verbs) -> None:
    for verb, (summary, example) in VERBS.items():
        parser = add_verb(verbs, verb, f"{summary}; the same command again resumes", run)
        parser.set_defaults(verb=verb)
        parser.epilog = f"Example: m3p {verb} {example} data.root=DATA run_dir=RUN trainer.max_steps=2000"
        parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="Hydra overrides")
        parser.add_argument(
            "-m",
            "--multirun",
            action="store_true",
            help="a run under run_dir for each combination of values such as seed=0,1,2: in turn, or as a SLURM array",
        )
        parser.add_argument(
            "--show", action="store_true", help="check the settings, print them all, or a sweep's runs, and exit"
        )
        parser.add_argument(
            "--dry-run", action="store_true", help="take a few steps, report memory, time and disk, and write nothing"
        )


def run(arguments: argparse.Namespace) -> None:
    stop = StopRequest()
    stop.listen(*PREEMPTION_SIGNALS)  # before the slow imports, since a job can be preempted at any time

    from m3p.cli.sweep import array_task, run_in_turn, show
    from m3p.config.sweep import Sweep

    command = [arguments.verb, *["--dry-run"] * arguments.dry_run]
    if not arguments.multirun:
        _train(arguments, command, arguments.overrides, stop)
    elif arguments.show:
        show(Sweep(arguments.verb, arguments.overrides))
    elif task := array_task(sweep := Sweep(arguments.verb, arguments.overrides)):
        _train(arguments, command, task.overrides, stop)
    else:
        run_in_turn(sweep, command, stop)


def _train(arguments: argparse.Namespace, command: list[str], overrides: list[str], stop: StopRequest) -> None:
    from m3p.config.compose import load_settings
    from m3p.config.settings import flatten

    settings = load_settings(arguments.verb, overrides)
    if arguments.show:
        from m3p.objectives.registry import build_objectives

        build_objectives(settings)
        print("\n".join(f"{key}={json.dumps(value)}" for key, value in flatten(settings.to_dict()).items()))
        return

    rank_info, devices = assigned_rank(), settings.trainer.devices
    if rank_info is None:
        if (devices := devices or _default_devices(settings.trainer.accelerator)) > 1:
            sys.exit(run_ranks([*command, *overrides], devices, stop))
        rank_info = RankInfo()
    elif devices not in (None, rank_info.local_world_size):
        raise UserError(
            f"trainer.devices={devices}, but the launcher started {rank_info.local_world_size} ranks on this machine."
        )

    if arguments.dry_run:
        with heavy_imports():
            from m3p.training.dry_run import dry_run

        if estimate := dry_run(settings, rank_info, stop):
            print(estimate.table())
        return

    with heavy_imports():
        from m3p.training.job import run_job

    ending = run_job(settings, rank_info, stop)
    ignore_preemption()
    if rank_info.rank == 0 and ending.stopped_by:
        print(
            f"Stopped by {ending.stopped_by.name}. Step {ending.step} is saved; the same command resumes.", flush=True
        )
        if IN_SWEEP in os.environ and ending.stopped_by != signal.SIGINT:
            sys.exit(STOPPED)
        requeue(ending.stopped_by)
    elif rank_info.rank == 0:
        print(f"Step {ending.step} is saved. Next: m3p evaluate or m3p export {settings.run_dir}")
    if ending.stopped_by == signal.SIGINT:
        sys.exit(128 + signal.SIGINT)


def _default_devices(accelerator: "Accelerator") -> int:
    import torch

    from m3p.utils.hardware import choose_accelerator

    return torch.cuda.device_count() if choose_accelerator(accelerator) == "cuda" else 1
