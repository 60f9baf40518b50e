"""--multirun of m3p pretrain and m3p finetune: all the runs in turn, or one of them as a task of a SLURM array."""

import logging
import os
import shlex
import signal
import sys

from m3p.config.sweep import Sweep, SweepRun
from m3p.distributed.launcher import run_child
from m3p.distributed.preemption import IN_SWEEP, STOPPED, StopRequest, ignore_preemption, requeue
from m3p.distributed.ranks import assigned_rank
from m3p.utils.errors import UserError

log = logging.getLogger(__name__)


def show(sweep: Sweep) -> None:
    """Check every run's settings, and print its number and folder."""
    print("\n".join(f"{number} {run.folder}" for number, run in enumerate(map(_checked, sweep))))


def array_task(sweep: Sweep) -> SweepRun | None:
    """This task's run, or None outside a job array. Task N takes run N."""
    env, whole = os.environ, f"--array=0-{len(sweep) - 1}"
    ranks = assigned_rank()
    if "SLURM_ARRAY_TASK_ID" not in env:
        if ranks and ranks.world_size > 1:
            raise UserError(
                f"Under srun or torchrun, a sweep must be a job array. Give sbatch {whole}, or {whole}%1 to take the "
                "runs in turn."
            )
        return None
    number = int(env["SLURM_ARRAY_TASK_ID"])
    if (last := int(env.get("SLURM_ARRAY_TASK_MAX", number))) >= len(sweep):
        raise UserError(f"The array goes up to {last}, but the sweep has {len(sweep)} runs. Give sbatch {whole}.")
    run, tasks = _checked(sweep[number]), int(env.get("SLURM_ARRAY_TASK_COUNT", len(sweep)))
    if ranks is None or ranks.rank == 0:
        log.info("Task %d of the sweep: %s", number, run.folder)
        if tasks < len(sweep):
            log.warning("This array takes only %d of the sweep's %d runs. %s takes all.", tasks, len(sweep), whole)
    return run


def run_in_turn(sweep: Sweep, command: list[str], stop: StopRequest) -> None:
    """Each run gets a new process, and so all the memory. One that fails does not hold up the rest."""
    runs, failed = list(map(_checked, sweep)), []
    for number, run in enumerate(runs, 1):
        log.info("Run %d of %d: m3p %s", number, len(runs), shlex.join([*command, *run.overrides]))
        status = run_child([*command, *run.overrides], {IN_SWEEP: "1"}, stop)
        interrupted = status == 128 + signal.SIGINT or stop.signal == signal.SIGINT
        if interrupted or status == STOPPED:
            ignore_preemption()
            print(f"The sweep stopped in run {number} of {len(runs)}. The same command resumes.", flush=True)
            if interrupted:
                sys.exit(128 + signal.SIGINT)
            if stop.signal:
                requeue(stop.signal)
            break
        if status:
            failed.append(str(run.folder))
    else:
        if not failed and "--dry-run" not in command:
            print(f"All {len(runs)} runs are done, under {runs[0].folder.parent}.")
    if failed:
        sys.exit(f"m3p: {len(failed)} of the {len(runs)} runs failed: {', '.join(failed)}.")


def _checked(run: SweepRun) -> SweepRun:
    if (run.folder.parent / "run.json").exists():
        raise UserError(f"{run.folder.parent} is a run. A sweep needs a run_dir of its own, to put its runs in.")
    return run
