"""The distributed context: a rank's device and cores, and the collectives that are not for gradients.

Values on the host go over gloo, so that agreeing on a count or a signal never waits for a GPU.
"""

import atexit
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from m3p.distributed.failures import explain
from m3p.distributed.launcher import die_with_parent
from m3p.distributed.ranks import RankInfo
from m3p.distributed.rendezvous import meet, share_of_cores
from m3p.utils.cores import usable_cores
from m3p.utils.errors import UserError
from m3p.utils.hardware import Accelerator, choose_accelerator, default_device

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DistributedContext:
    """One rank's view of the job. Every rank must call each method, in the same order."""

    rank_info: RankInfo
    device: torch.device
    group: Any = None  # the gloo group, or None for a lone process
    cores: int = field(default_factory=usable_cores)  # the CPU cores that this rank has to itself

    @property
    def rank(self) -> int:
        return self.rank_info.rank

    @property
    def world_size(self) -> int:
        return self.rank_info.world_size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """All-reduce `values` in place, and return them."""
        if self.group is not None:
            dist.all_reduce(values, group=self.group if values.is_cpu else None)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's picklable `value`, in rank order."""
        values = [value] * self.world_size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def fail_together(self, error: str | None) -> None:
        """If any rank passes an error message, all stop, and the main rank reports the first."""
        if errors := [each for each in self.gather(error) if each]:
            raise UserError(errors[0]) if self.is_main else SystemExit(1)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block whose UserError on any rank stops them all. It must hold no collective."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        self.fail_together(message)

    def on_main(self, work: Callable[[], T]) -> T:
        """The main rank does the work; all get its result, or its failure."""
        result: Any = None
        with self.together():
            if self.is_main:
                result = work()
        return self.gather(result)[0]


@contextmanager
def init_distributed(
    rank_info: RankInfo, timeout_minutes: float = 30, always_group: bool = False, accelerator: Accelerator = "auto"
) -> Iterator[DistributedContext]:
    """Claim this rank's device and join the other ranks. A communication error in the block becomes a UserError.

    With `always_group`, a lone process gets a process group too, which DeepSpeed needs.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    if rank_info.rank:
        logging.getLogger("m3p").setLevel(logging.ERROR)
    device = claim_device(rank_info, accelerator)
    if rank_info.world_size == 1 and not always_group:
        yield DistributedContext(rank_info, device)
        return

    timeout = timedelta(minutes=timeout_minutes)
    store, peers = meet(rank_info, device.type, timeout)
    cores = share_of_cores(peers[rank_info.rank], peers)
    if rank_info.local_world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cores)
    backend, group = "nccl" if device.type == "cuda" else "gloo", None
    try:
        dist.init_process_group(
            backend, store=store, rank=rank_info.rank, world_size=rank_info.world_size, timeout=timeout
        )
        group = dist.new_group(backend="gloo", timeout=timeout)
        yield DistributedContext(rank_info, device, group, cores)
    except (UserError, SystemExit):
        atexit.register(_fail_at_once)
        raise
    except RuntimeError as error:
        if (explained := explain(error, rank_info.rank, connected=group is not None)) is None:
            raise
        atexit.register(_fail_at_once)
        raise explained from None
    dist.destroy_process_group()


def _fail_at_once() -> None:
    """A failure leaves gloo's threads running, and one that wakes while Python shuts down aborts the process."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def claim_device(rank_info: RankInfo, accelerator: Accelerator) -> torch.device:
    """This rank's device, which becomes the current one if it is a GPU."""
    on_cpu = accelerator != "auto" and choose_accelerator(accelerator) == "cpu"
    device = torch.device("cpu") if on_cpu else default_device(rank_info.local_rank)
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        if gpus < rank_info.local_world_size:
            raise UserError(
                f"This machine runs {rank_info.local_world_size} ranks, but they see {gpus} GPUs. "
                "Under SLURM, make --gpus-per-node equal --ntasks-per-node."
            )
        if gpus > rank_info.local_world_size:
            log.warning("Using %d of this machine's %d GPUs.", rank_info.local_world_size, gpus)
        torch.cuda.set_device(device)
    return device
