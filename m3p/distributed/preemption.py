"""Stop signals, and requeueing the SLURM job after one.

A handler only notes the signal. Saving inside one would catch a step half done, and each rank at a different point.
"""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from m3p.distributed.slurm import job_id, job_state, run_slurm
from m3p.utils.errors import UserError

log = logging.getLogger(__name__)

PREEMPTION_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
STOP_SIGNALS = (*PREEMPTION_SIGNALS, signal.SIGINT)
# m3p.sbatch sets this when m3p runs in a container, which has no scontrol. It requeues if the file appears.
REQUEUE_FLAG = "M3P_REQUEUE_FLAG"
# A sweep sets this for the runs that it takes in turn. It requeues itself if one exits with the status `STOPPED`.
IN_SWEEP, STOPPED = "M3P_IN_SWEEP", os.EX_TEMPFAIL


class StopRequest:
    """Holds the first stop signal that came, for training to act on at the end of a step."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None

    def listen(self, *signals: "signal.Signals") -> None:
        """Note these signals from now on, in place of their usual effect."""
        for number in signals:
            signal.signal(number, self.note)
        # The launcher starts ranks with these blocked, so that an early one waits for this handler.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def note(self, number: int, frame: FrameType | None) -> None:
        """A signal handler."""
        self.signal = self.signal or signal.Signals(number)


def ignore_preemption() -> None:
    """Call it once the work is saved. Python drops its handlers as it exits, so a late signal would fail the job."""
    for number in PREEMPTION_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Hold stop signals back, also from the processes started in the block: SLURM signals every process of a job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def requeue(cause: signal.Signals) -> None:
    """Put this SLURM job, if there is one, back in the queue. Failing to is reported, and costs no work."""
    job = job_id()
    if job is None or cause not in PREEMPTION_SIGNALS:
        return
    try:
        if flag := os.environ.get(REQUEUE_FLAG):
            log.info("Asking the batch script to requeue job %s, through %s.", job, flag)
            Path(flag).touch()
            return
        # A successful requeue makes SLURM signal the job, which must not cut scontrol short.
        with stop_signals_blocked():
            # scancel sends SIGTERM too, and scontrol would bring the cancelled job back to life.
            if cause == signal.SIGTERM and (state := job_state(job)) not in (None, "RUNNING"):
                log.info("SLURM is ending job %s itself (%s), so m3p does not requeue it.", job, state)
                return
            log.info("Requeueing SLURM job %s.", job)
            run_slurm("scontrol", "requeue", job)
    except (UserError, OSError) as error:
        log.warning("The job was not requeued: %s. The checkpoint is safe; submit the same command again.", error)
