import json
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from m3p.cli.main import run as cli
from tests.cluster.helpers import DROPOUT, fault, wait_for
from tests.cluster.network import ADDRESSES, PROBE, probed
from tests.cluster.slurm import running_slurm
from tests.support import (
    REPOSITORY,
    SCENES,
    assert_close,
    assert_identical,
    compile_latex,
    contents,
    m3p,
    overrides,
    saved_steps,
)

pytestmark = pytest.mark.cluster

SCRIPT = REPOSITORY / "launch" / "m3p.sbatch"
# Both nodes have the same two real cores, and with one core a task both ranks would be bound to the first.
TWO_NODES = ["--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=2", SCRIPT]
ZERO2 = DROPOUT | {"strategy": "zero2"}
# Like a container, it has no SLURM commands, and it does not see the shared data set.
CONTAINER = """#!/bin/sh
exec unshare --mount sh -c 'mount -t tmpfs none {hidden} && PATH={bin} exec "$@"' sh "$@"
"""
# Each task of an array notes its start. The second requeues itself once, while the first is still running.
ARRAY_TASK = """
import os, pathlib, signal, time
from m3p.distributed.preemption import requeue

task, starts = os.environ["SLURM_ARRAY_TASK_ID"], pathlib.Path("array-starts")
with starts.open("a") as file:
    file.write(task)
if task == "1" and "SLURM_RESTART_COUNT" not in os.environ:
    assert os.environ["SLURM_JOB_ID"] == os.environ["SLURM_ARRAY_JOB_ID"]
    while "0" not in starts.read_text():
        time.sleep(0.1)
    requeue(signal.SIGUSR1)
while starts.read_text().count("1") < 2:
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as running:
        yield running


def interrupt(slurm, data, folder, changes, *scancel):
    """Submit pretraining, run scancel after step 6, and return the job's log and how it ended."""
    log, flag = folder / "job.log", folder / "paused"
    settings = overrides(data, folder / "run", changes)
    job = slurm.submit(log, *TWO_NODES, "pretrain", *settings, env=fault("pause after 6 0", flag))
    wait_for(flag.exists, log.read_text)
    slurm("scancel", *scancel, job)
    time.sleep(2)  # for SLURM to deliver it
    flag.unlink()
    ending = slurm.wait(job, log)
    return log.read_text(), ending


@pytest.mark.parametrize(
    ("changes", "scancel"),
    [
        (ZERO2, ["--signal=USR1"]),
        (DROPOUT | {"strategy": "ddp"}, ["--signal=TERM", "--full"]),
    ],
    ids=["usr1-to-tasks", "term-to-script-and-srun"],
)
def test_a_signalled_job_requeues_once_and_matches(slurm, uninterrupted, data, tmp_path, changes, scancel):
    log, ending = interrupt(slurm, data, tmp_path, changes, *scancel)
    assert "JobState=COMPLETED" in ending, log
    assert "Restarts=1" in ending, log
    assert "Traceback" not in log
    starts = json.loads((tmp_path / "run" / "run.json").read_text())["starts"]
    assert [(start["from_step"], start["ranks"]) for start in starts] == [(0, 2), (7, 2)]
    assert_identical(tmp_path / "run", uninterrupted(changes | {"trainer.devices": 2}))


def test_nodes_whose_names_resolve_to_loopback_train_together(slurm, data, tmp_path):
    for node in slurm.nodes:
        assert slurm("srun", f"--nodelist={node.name}", "sh", "-c", "getent hosts $(hostname)").startswith("127.")
    log, settings = tmp_path / "job.log", overrides(data, tmp_path / "run", {"trainer.max_steps": 3})
    job = slurm.submit(log, *TWO_NODES, "pretrain", *settings, env={"MASTER_ADDR": "n1"})
    assert "JobState=COMPLETED" in slurm.wait(job, log), log.read_text()
    assert saved_steps(tmp_path / "run") == [3]


def test_a_job_in_a_container_reads_node_local_data_across_a_requeue(slurm, data, tmp_path):
    log, flag, container = tmp_path / "job.log", tmp_path / "paused", tmp_path / "container"
    container.write_text(CONTAINER.format(hidden=data.parent, bin=Path(sys.executable).parent))
    container.chmod(0o755)
    page = (REPOSITORY / "docs" / "cluster.md").read_text()
    recipe, root = re.search(r"(?s)# stage.sh\n(.*?)```.*?'data.root=(.*?)'", page).groups()
    recipe = recipe.replace("/scratch", str(slurm.nodes[0].scratch)).replace(" DATA ", f" {data} ")
    (tmp_path / "stage.sh").write_text(recipe)
    env = fault("pause after 6 0", flag) | {"M3P_SETUP": tmp_path / "stage.sh", "M3P_WRAPPER": container}

    job = slurm.submit(log, *TWO_NODES, "pretrain", *overrides(root, tmp_path / "run"), env=env)
    wait_for(flag.exists, log.read_text)
    kept, lost = (node.disk / f"m3p-{job}" for node in slurm.nodes)
    (kept / "mark").touch()
    slurm("scancel", "--signal=USR1", job)
    time.sleep(2)  # for SLURM to deliver it
    flag.unlink()
    # The second node comes back as one whose copy was cut short.
    wait_for(lambda: "Requeueing" in log.read_text(), log.read_text)
    shutil.rmtree(lost.rename(f"{lost}.partial") / "text")

    ending = slurm.wait(job, log)
    assert "JobState=COMPLETED" in ending and "Restarts=1" in ending, log.read_text()
    starts = json.loads((tmp_path / "run" / "run.json").read_text())["starts"]
    assert [start["from_step"] for start in starts] == [0, 7]
    assert (kept / "mark").exists() and contents(lost / "text") == contents(data / "text")
    assert not list(slurm.home.glob(".m3p-requeue-*"))


def test_requeueing_one_array_task_leaves_the_others(slurm, tmp_path):
    log, program = tmp_path / "job.log", tmp_path / "task.py"
    program.write_text(ARRAY_TASK)
    job = slurm.submit(log, "--array=0-1", "--requeue", "--open-mode=append", f"--wrap={sys.executable} {program}")
    slurm.wait(job, log)
    assert sorted((slurm.home / "array-starts").read_text()) == ["0", "1", "1"], log.read_text()


def test_a_sweep_with_a_preempted_task_ends_in_a_table(slurm, plain_run, data, tmp_path):
    log, flag, sweep = tmp_path / "job.log", tmp_path / "paused", tmp_path / "a_b&c"
    (tmp_path / "setup.sh").write_text("if ((SLURM_ARRAY_TASK_ID)); then unset PYTHONPATH; fi")
    env = fault("pause after 6 0", flag) | {"M3P_SETUP": tmp_path / "setup.sh"}
    settings = overrides(data, sweep, {"seed": "0,1,2"})
    # By its name alone, as an install puts it on the PATH.
    options = ["--array=0-2", "--cpus-per-task=2", SCRIPT.name]
    job = slurm.submit(log, *options, "pretrain", "--multirun", *settings, env=env)
    wait_for(flag.exists, log.read_text)
    slurm("scancel", "--signal=USR1", f"{job}_0")
    time.sleep(2)  # for SLURM to deliver it
    flag.unlink()
    assert slurm.wait(job, log).count("JobState=COMPLETED") == 3, log.read_text()

    runs = sorted(sweep.iterdir())
    starts = [[each["from_step"] for each in json.loads((run / "run.json").read_text())["starts"]] for run in runs]
    assert starts == [[0, 7], [0], [0]]
    assert_close(runs[0], plain_run)
    for run in runs:
        cli(["evaluate", str(run), str(data), "--json", str(run / "test.json")])
    latex = m3p("table", sweep, "--format", "latex")
    assert re.search(r"a\\_b\\&c & 3( & \$[\d.]+ \\pm [\d.]+\$){5} \\\\", latex), latex
    assert compile_latex(latex, tmp_path).exists()


@pytest.mark.parametrize(
    ("options", "env", "masks", "cores"),
    [
        ("--ntasks=2 --cpus-per-task=1", {}, [8, 8], [8, 8]),
        ("--ntasks=2 --cpus-per-task=1", {"SLURM_CPU_BIND": "mask_cpu:3"}, [16, 16], [8, 8]),
        ("--ntasks=1 --cpus-per-task=2", {}, [16], [16]),
        ("--ntasks=1 --gpus=1 --cpus-per-gpu=2", {}, [16], [16]),
        ("--ntasks=1 --exclusive", {}, [16], [16]),
    ],
    ids=["own-masks", "shared-mask", "cpus-per-task", "cpus-per-gpu", "exclusive"],
)
def test_each_rank_gets_its_share_of_the_cores(slurm, tmp_path, options, env, masks, cores):
    log, setup = tmp_path / "job.log", tmp_path / "setup.sh"
    setup.write_text("export PROBE_CORES=8; unset OMP_NUM_THREADS")
    env = env | {"M3P_SETUP": setup, "M3P_WRAPPER": f"env CUDA_VISIBLE_DEVICES= {sys.executable} {PROBE}"}
    slurm.wait(slurm.submit(log, "--nodes=1", *options.split(), SCRIPT, "probe", env=env), log)
    ranks = probed(log.read_text())
    assert (ranks["mask"], ranks["cores"]) == (masks, cores)
    if len(cores) == 2:
        assert (ranks["threads"], ranks["workers"]) == ([8, 8], [7, 7])
    assert set(ranks["master"]) <= set(ADDRESSES.values())


def test_a_job_whose_gpus_are_unusable_does_not_train_on_the_cpu(slurm, data, tmp_path):
    log, settings = tmp_path / "job.log", overrides(data, tmp_path / "run")
    env = {"M3P_WRAPPER": "env CUDA_VISIBLE_DEVICES=99"}  # so that a real GPU is unusable too
    job = slurm.submit(log, "--gpus=2", "--nodes=1", SCRIPT, "pretrain", *settings, env=env)
    assert "JobState=FAILED" in slurm.wait(job, log)
    assert re.search(r"(?s)CUDA is unusable on n.*SLURM_GPUS_ON_NODE=2.*trainer\.accelerator=cpu", log.read_text())
    assert not (tmp_path / "run").exists()


def test_the_doctor_checks_every_rank_under_plain_srun(slurm, tmp_path):
    doctor = ["srun", "--nodes=2", "--cpus-per-task=2", "m3p", "doctor", "--no-compile"]
    report = slurm(*doctor, tmp_path)
    assert re.search(r"ok +all-reduce +[\d.]+ GB/s .* among 2 ranks", report), report
    assert report.endswith("Training can start.") and not list(tmp_path.iterdir())
    report = slurm(*doctor, slurm.nodes[0].scratch, status=1)
    assert re.search(r"failed +locks .* is not the folder that rank 0 sees \(rank 1 on n2\)", report), report


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, data, tmp_path):
    log, ending = interrupt(slurm, data, tmp_path, DROPOUT)
    assert "JobState=CANCELLED" in ending, log
    assert "Restarts=0" in ending
    assert saved_steps(tmp_path / "run") == [4, 7], log


def test_evaluation_runs_on_two_nodes(slurm, exported, data, tmp_path):
    log, results = tmp_path / "job.log", tmp_path / "results.json"
    job = slurm.submit(log, *TWO_NODES, "evaluate", exported, data, "--json", results)
    assert "JobState=COMPLETED" in slurm.wait(job, log), log.read_text()
    assert json.loads(results.read_text())["languages"]["ru"]["captions"] == SCENES["test"]


def test_a_failure_fails_the_job(slurm, tmp_path):
    log = tmp_path / "job.log"
    job = slurm.submit(log, *TWO_NODES, "pretrain", "sed=1")
    assert "JobState=FAILED" in slurm.wait(job, log)
    assert "Did you mean seed?" in log.read_text()


def test_extraction_runs_as_an_array(slurm, data, tmp_path):
    log, script = tmp_path / "job.log", REPOSITORY / "launch" / "extract.sbatch"
    (tmp_path / "setup.sh").write_text("export GREETING=hello$UNSET")
    (tmp_path / "wrapper.sh").write_text('echo "$GREETING from $1"; exec "$@"')
    env = {"M3P_SETUP": tmp_path / "setup.sh", "M3P_WRAPPER": f"sh {tmp_path}/wrapper.sh"}
    for name, array, changes in (("many", "1-3", {}), ("one", "0", env)):
        options = ["--out", tmp_path / name, "--detector", "shapes", "--shard-size", 16]
        slurm.wait(slurm.submit(log, f"--array={array}", script, data.parent / "images", *options, env=changes), log)
    assert "hello from m3p" in log.read_text()
    assert (tmp_path / "many" / "manifest.json").exists(), log.read_text()
    assert contents(tmp_path / "many") == contents(tmp_path / "one")
