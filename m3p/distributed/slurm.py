"""What m3p asks SLURM: which job this is, its state, and where its first node is."""

import os
import re
import subprocess

from m3p.utils.errors import UserError

TIMEOUT_SECONDS = 60


def run_slurm(*command: str) -> str:
    """The output of a SLURM command. Its failure is a UserError that gives the reason as a clause."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=TIMEOUT_SECONDS).stdout
    except FileNotFoundError:
        raise UserError(f"{command[0]} was not found") from None
    except subprocess.SubprocessError as error:
        raise UserError(f"{command[0]} failed ({(getattr(error, 'stderr', None) or str(error)).strip()})") from None


def job_id() -> str | None:
    """This job as SLURM's commands name it, or None outside a job."""
    # One task of an array has the array's own number as SLURM_JOB_ID, and commands take that to mean every task.
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def job_state(job: str) -> str | None:
    """A job's state, such as RUNNING, or None if SLURM does not tell."""
    try:
        return run_slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").strip() or None
    except UserError:
        return None


def export_master() -> None:
    """Under srun, default MASTER_ADDR to the address that SLURM has for the first node, and MASTER_PORT by job."""
    env = os.environ
    try:
        if "MASTER_ADDR" not in env:
            first = run_slurm("scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
            env["MASTER_ADDR"] = re.findall(r"NodeAddr=(\S+)", run_slurm("scontrol", "show", "node", first))[0]
        if "MASTER_PORT" not in env:
            env["MASTER_PORT"] = str(20000 + int(env["SLURM_JOB_ID"]) % 10000)
    except (UserError, LookupError) as error:
        raise UserError(
            f"Cannot find the job's first node: {error}. Export MASTER_ADDR and MASTER_PORT, as m3p.sbatch does."
        ) from None
