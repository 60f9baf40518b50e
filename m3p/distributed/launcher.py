"""Starting m3p again: a rank for each device when neither srun nor torchrun has, or one run of a sweep."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from types import FrameType

from m3p.distributed.preemption import STOP_SIGNALS, StopRequest, stop_signals_blocked

RENDEZVOUS = "M3P_RENDEZVOUS"
GRACE_SECONDS = 10
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have this process killed when its parent dies. An orphan would go on holding the run's lock and a GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def run_ranks(argv: Sequence[str], count: int, stop: StopRequest) -> int:
    """Run `m3p *argv` as `count` ranks, pass signals on to them, and return the exit status."""
    with tempfile.TemporaryDirectory(prefix="m3p-") as folder:
        env = {RENDEZVOUS: f"file://{folder}/store", "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        return _wait(_start(argv, [env | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(count)], stop))


def run_child(argv: Sequence[str], env: Mapping[str, str], stop: StopRequest) -> int:
    """The same for one process, with these further variables."""
    return _wait(_start(argv, [env], stop))


def _start(argv: Sequence[str], envs: Sequence[Mapping[str, str]], stop: StopRequest) -> list[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", "m3p", *argv]
    with stop_signals_blocked():
        processes = [subprocess.Popen(command, env={**os.environ, **env}, preexec_fn=die_with_parent) for env in envs]

        def pass_on(number: int, frame: FrameType | None) -> None:
            stop.note(number, frame)
            for process in processes:
                process.send_signal(number)

        earlier = stop.signal
        for number in STOP_SIGNALS:
            signal.signal(number, pass_on)
    if earlier:  # it came before there were processes to pass it to
        signal.raise_signal(earlier)
    return processes


def _wait(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """Wait until all ranks have ended or one has failed. Returns the first failure's status, as a shell would."""
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        time.sleep(0.05)
    for number, status in enumerate(statuses):
        if status and status < 0:
            who = f"rank {number}" if len(ranks) > 1 else "the run"
            print(f"m3p: {who} was killed by {signal.Signals(-status).name}.", file=sys.stderr)

    # After a failure the others get time to say why, but one that is stuck in a collective is not waited for.
    deadline = time.monotonic() + GRACE_SECONDS
    for rank in ranks:
        try:
            rank.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            rank.kill()
            rank.wait()
    return next((status if status > 0 else 128 - status for status in statuses if status), 0)
