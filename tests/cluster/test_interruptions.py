import os
import signal
import subprocess
import time

import pytest

from m3p.utils.errors import UserError
from tests.cluster.helpers import DROPOUT, TWO_RANKS, fault, rewound, wait_for
from tests.extending import added_settings, install
from tests.support import (
    PARALLEL,
    STEPS_PER_EPOCH,
    assert_identical,
    contents,
    finish,
    flip_byte,
    m3p,
    mixing,
    overrides,
    saved_steps,
    start,
    train,
)

pytestmark = pytest.mark.cluster

DDP = DROPOUT | TWO_RANKS | {"strategy": "ddp"}
LONE = {"RANK": "0"}  # which a fault needs to find its process


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_a_killed_run_ends_bit_identical(uninterrupted, data, tmp_path, strategy):
    changes = DDP | {"strategy": strategy}
    command = ["pretrain", *overrides(data, tmp_path, changes)]
    for moment, newest in [
        ("after 6", 4),  # in the middle of an epoch
        ("after 5", 4),  # and again, before any new checkpoint
        (f"after {STEPS_PER_EPOCH}", 8),  # at an epoch's end
        ("saving 16", 12),
    ]:
        m3p(*command, env=fault(f"kill-all {moment} 0"), status=-signal.SIGKILL)
        assert saved_steps(tmp_path)[-1] == newest
    assert len(list(tmp_path.glob("checkpoints/.step-00000016*/optimizer.safetensors"))) == 1

    assert "from step 12" in m3p(*command)
    assert_identical(tmp_path, uninterrupted(changes))
    assert not list(tmp_path.glob("checkpoints/.*"))


def test_signals_save_and_a_live_run_is_locked(uninterrupted, data, tmp_path):
    run, flag = tmp_path / "run", tmp_path / "paused"
    command = ["pretrain", *overrides(data, run, DDP | {"data.workers": 1})]
    no_scontrol = {"SLURM_JOB_ID": "7", "PATH": str(tmp_path)}
    for step, number, send, env, status, message in [
        (2, signal.SIGUSR1, os.kill, no_scontrol, 0, "scontrol was not found. The checkpoint is safe"),
        (5, signal.SIGTERM, os.killpg, {}, 0, "Stopped by SIGTERM"),  # the loader's workers get it too
        (9, signal.SIGINT, os.killpg, {}, 130, "Stopped by SIGINT"),
    ]:
        process = start(*command, env=env | fault(f"pause after {step} 0", flag))
        wait_for(lambda: flag.exists() or process.poll() is not None)  # noqa: B023
        with pytest.raises(UserError, match="Another live job"):
            train(data, run, DROPOUT)
        send(process.pid, number)
        time.sleep(0.5)  # for the launcher to pass it on
        flag.unlink()
        assert message in finish(process, status)
        assert saved_steps(run)[-1] == step + 1

    m3p(*command)
    assert_identical(run, uninterrupted(DDP))


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("zero2", 1)])
def test_when_one_rank_dies_the_other_exits(data, tmp_path, strategy, rank):
    # Without that head the model has an odd number of values, which ZeRO's buckets must allow for.
    command = ["pretrain", *overrides(data, tmp_path, DDP | {"strategy": strategy, "objectives.mc_vlm.enabled": False})]
    output = m3p(*command, env=fault(f"kill-rank after 5 {rank}"), status=128 + signal.SIGKILL)
    assert f"rank {rank} was killed by SIGKILL" in output
    assert f"Rank {1 - rank} stops, as another has died" in output
    assert saved_steps(tmp_path) == [4]


def test_a_shard_that_one_rank_finds_damaged_stops_both_with_one_message(own_data, tmp_path):
    train(own_data, tmp_path / "run", DROPOUT | {"trainer.max_steps": 1})  # a new model reads images on every rank
    flip_byte(own_data / "regions" / "regions-000000.tar", 19 * 4096 + 520)  # the first training image's boxes
    output = m3p("pretrain", *overrides(own_data, tmp_path / "run", DDP), status=1)
    assert output.count("regions-000000.tar is damaged") == 1


def test_a_diverging_run_stops_on_all_ranks(data, tmp_path):
    changes = DDP | {"strategy": "zero2", "optim.lr": 1e30, "validation.enabled": False}
    output = m3p("pretrain", *overrides(data, tmp_path, changes), status=1)
    assert output.count("Step 2 is not finite") == 1
    assert " of train-000" in output
    assert saved_steps(tmp_path) == []


def test_a_users_objective_and_stream_are_killed_and_resume_exactly_on_two_ranks(data, tmp_path):
    objective, stream, _ = added_settings(data)
    changes, path = DDP | objective | stream | {"strategy": "zero2"}, str(install(tmp_path / "modules"))
    m3p("pretrain", *overrides(data, tmp_path / "whole", changes), env={"PYTHONPATH": path})
    command, kill = ["pretrain", *overrides(data, tmp_path / "run", changes)], fault("kill-all backward 11 1")
    m3p(*command, env=kill | {"PYTHONPATH": os.pathsep.join([kill["PYTHONPATH"], path])}, status=-signal.SIGKILL)
    assert "Resuming" in m3p(*command, env={"PYTHONPATH": path})
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_a_mixed_run_with_parallel_text_resumes_exactly_under_zero_2(translated, other_data, tmp_path):
    changes = DDP | PARALLEL | mixing({"scenes": translated, "more": other_data}) | {"strategy": "zero2"}
    changes |= {
        "batch.per_device": 3,
        "objectives.contrastive.extra_images": 2,
        "objectives.contrastive.self_normalisation": 0.1,
        "optim.word_lr_scale": 2,
        "trainer.max_steps": 9,
    }
    m3p("pretrain", *overrides(None, tmp_path / "whole", changes))
    assert "from step 4" in m3p(
        "pretrain", *overrides(None, rewound(tmp_path / "whole", tmp_path / "resumed", 4), changes)
    )
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def test_three_ranks_resume_exactly(data, tmp_path):
    """With two, a sum does not depend on its order."""
    changes = DDP | {"trainer.devices": 3, "trainer.max_steps": 8}
    m3p("pretrain", *overrides(data, tmp_path / "whole", changes))
    m3p("pretrain", *overrides(data, rewound(tmp_path / "whole", tmp_path / "resumed", 4), changes))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


def test_zero_gives_up_on_a_silent_rank_after_the_timeout(data, tmp_path):
    changes = DDP | {"strategy": "zero2", "trainer.timeout_minutes": 0.25}
    silent = fault("pause backward 2 1", tmp_path / "paused")
    output = finish(start("pretrain", *overrides(data, tmp_path / "run", changes), env=silent), status=1, timeout=200)
    assert "15000ms" in output


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_loses_nothing_older(uninterrupted, data, small_disk):
    run = rewound(uninterrupted(DDP), small_disk / "run", 16)
    older = contents(run / "checkpoints")
    space = os.statvfs(small_disk)
    (small_disk / "ballast").write_bytes(bytes(space.f_bavail * space.f_frsize - 150_000))

    # With keep=1, pruning before the new checkpoint is complete would leave none at all.
    command = ["pretrain", *overrides(data, run, DDP | {"checkpoint.keep": 1})]
    output = m3p(*command, status=1)
    assert "Cannot save" in output
    assert "No space left on device" in output
    assert contents(run / "checkpoints") == older

    (small_disk / "ballast").unlink()
    m3p(*command)
    assert_identical(run, uninterrupted(DDP))


@pytest.mark.parametrize("spare", [0, 4096])
def test_a_disk_that_fills_under_the_logs_stops_the_run_with_a_sentence(data, small_disk, spare, tmp_path):
    flag, changes = tmp_path / "paused", {"trainer.max_steps": 2000, "checkpoint.every_steps": 2000}
    process = start(
        "pretrain", *overrides(data, small_disk / "run", changes), env=fault("pause after 1 0", flag) | LONE
    )
    wait_for(lambda: flag.exists() or process.poll() is not None)
    # metrics.jsonl moves off the disk when there is a spare block, so that TensorBoard is the one to fail.
    if spare:
        (small_disk / "run/metrics.jsonl").unlink()
        (small_disk / "run/metrics.jsonl").symlink_to(tmp_path / "metrics.jsonl")
    space = os.statvfs(small_disk)
    (small_disk / "ballast").write_bytes(bytes(space.f_bavail * space.f_frsize - spare))
    flag.unlink()
    assert "No space left on device. The same command resumes" in finish(process, status=1)
