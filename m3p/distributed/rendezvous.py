"""The ranks' first meeting, before any process group exists: each says where it runs and what it has."""

import json
import os
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from fractions import Fraction

import torch.distributed as dist

from m3p.distributed.launcher import RENDEZVOUS
from m3p.distributed.network import LOOPBACK, Master, address_towards, check_interface, default_interface
from m3p.distributed.ranks import RankInfo
from m3p.utils.cores import allowed_cores
from m3p.utils.errors import UserError, first_line


@dataclass(frozen=True)
class Peer:
    """What one rank tells the others."""

    host: str
    node_rank: int
    address: str  # its own, on the route to the master
    device_type: str
    cores: list[int]  # its affinity mask

    def shares_node_with(self, other: "Peer") -> bool:
        return (self.host, self.node_rank) == (other.host, other.node_rank)


def meet(rank_info: RankInfo, device_type: str, timeout: timedelta) -> tuple[dist.Store, list[Peer]]:
    """Wait for all ranks and choose gloo's interface. Returns the store for process groups, and the ranks in order."""
    check_interface()
    store, address = _open_store(rank_info, timeout)
    me = Peer(socket.gethostname(), rank_info.node_rank, address, device_type, allowed_cores())
    store.set(f"m3p/peer/{rank_info.rank}", json.dumps(asdict(me)))
    keys = [f"m3p/peer/{rank}" for rank in range(rank_info.world_size)]
    try:
        peers = [Peer(**json.loads(value)) for value in store.multi_get(keys)]
    except RuntimeError as error:
        raise _ranks_missing(rank_info, error) from None

    if others := [peer for peer in peers if peer.device_type != device_type]:
        raise UserError(
            f"The ranks disagree on the device: {device_type} on {me.host}, "
            f"but {others[0].device_type} on {others[0].host}. Give every node GPUs, or none."
        )
    # The master's name may resolve to loopback on its own node, so that node takes the route to another instead.
    if me.shares_node_with(peers[0]):
        address = address_towards([peer.address for peer in peers])
    default_interface(address)
    return store, peers


def share_of_cores(me: Peer, peers: Sequence[Peer]) -> int:
    """The cores that a rank has to itself: each core in its mask is divided among the ranks that may run on it.

    srun may give every task its own cores, one mask to all of a node's tasks, or a mask for each socket.
    """
    users = Counter(core for peer in peers if peer.shares_node_with(me) for core in peer.cores)
    return max(1, int(sum(Fraction(1, users[core]) for core in me.cores)))


def _open_store(rank_info: RankInfo, timeout: timedelta) -> tuple[dist.Store, str]:
    """The key-value store that all ranks share, and the address from which this rank reaches it."""

    def connect(url: str) -> dist.Store:
        store, _, _ = next(dist.rendezvous(url, rank_info.rank, rank_info.world_size, timeout=timeout))
        store.set_timeout(timeout)
        return store

    if rank_info.world_size == 1:
        return dist.HashStore(), LOOPBACK
    if RENDEZVOUS in os.environ:
        return connect(os.environ[RENDEZVOUS]), LOOPBACK

    master = Master.from_environment()
    # Rank 0 opens the port. The others wait for it here, as torch's own retries would fill the log with stack traces.
    address = master.wait(timeout.total_seconds()) if rank_info.rank else None
    try:
        store = connect("env://")
    except dist.DistStoreError as error:
        raise _ranks_missing(rank_info, error) from None
    except dist.DistNetworkError as error:
        if "address already in use" in str(error).lower():
            raise UserError(
                f"Port {master.port} is in use on {socket.gethostname()}, where rank 0 must listen. "
                "Set MASTER_PORT to a free one."
            ) from None
        raise master.unreachable(first_line(error)) from None
    return store, address or master.wait(timeout.total_seconds())


def _ranks_missing(rank_info: RankInfo, error: Exception) -> UserError:
    return UserError(
        f"Not all {rank_info.world_size} ranks came to the rendezvous: {first_line(error)}\n"
        "The output of those that did not should say why."
    )
