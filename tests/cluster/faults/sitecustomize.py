"""Brings about a fault at an exact moment of a real run. Python imports this file when its folder is on PYTHONPATH.

FAULT is `ACTION MOMENT STEP RANK`, such as `kill-all saving 8 0`.
"""

import os
import signal
import sys
import time
from pathlib import Path


def pause():
    """Tell the test that the moment has come, and wait until it has done its part."""
    flag = Path(os.environ["FAULT_FLAG"])
    flag.touch()
    while flag.exists():
        time.sleep(0.02)


ACTIONS = {
    "kill-all": lambda: os.killpg(0, signal.SIGKILL),
    "kill-rank": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "pause": pause,
}


def arm(action, moment, step):
    from m3p.runs.checkpoints import CheckpointState
    from m3p.training.callbacks.checkpointer import Checkpointer
    from m3p.training.module import M3PModule

    write, on_step_end = CheckpointState.write, Checkpointer.on_step_end

    def write_state(state, path):  # the tensors are on disk by now, but the folder has not been renamed
        if (moment, step) == ("saving", state.step):
            action()
        write(state, path)

    def after_step(checkpointer, trainer, module):
        on_step_end(checkpointer, trainer, module)
        if (moment, step) == ("after", trainer.global_step):
            checkpointer.wait()
            action()

    def before_backward(module, loss):
        if (moment, step) == ("backward", module.global_step + 1):
            action()

    CheckpointState.write, Checkpointer.on_step_end = write_state, after_step
    M3PModule.on_before_backward = before_backward


if "FAULT" in os.environ and "pretrain" in sys.orig_argv:
    action, moment, step, rank = os.environ["FAULT"].split()
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID")) == rank:
        arm(ACTIONS[action], moment, int(step))
