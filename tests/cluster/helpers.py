import shutil
import time
from pathlib import Path

from m3p.runs.checkpoints import Checkpoints
from tests.support import m3p, overrides, train

TWO_RANKS = {"trainer.devices": 2}
DROPOUT = {"model.dropout": 0.1, "trainer.max_steps": 20, "checkpoint.every_steps": 4}
# Parity is promised on a CPU, where kernels are deterministic, and these tests start more ranks than a GPU allows.
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


def fault(description, flag=""):
    return {"PYTHONPATH": str(Path(__file__).with_name("faults")), "FAULT": description, "FAULT_FLAG": str(flag)}


def train_on_ranks(data, run, changes):
    """One plain process can be this one, which spares it the imports."""
    if changes.get("trainer.devices", 1) == 1 and changes.get("strategy", "ddp") == "ddp":
        train(data, run, changes)
    else:
        m3p("pretrain", *overrides(data, run, changes))


def wait_for(condition, explain=lambda: "", seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


def rewound(run, copy, step):
    """A copy of a run as it would be had it been killed just before its next checkpoint after `step`."""
    shutil.copytree(run, copy)
    for checkpoint in Checkpoints(copy).all():
        if checkpoint.step > step:
            shutil.rmtree(checkpoint.folder)
    return copy
