"""What training needs from DDP or ZeRO, beyond Lightning's strategy."""

from typing import Protocol

import torch
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment
from pytorch_lightning.strategies import Strategy
from torch import Tensor

from m3p.distributed.ranks import RankInfo
from m3p.model.network import M3P
from m3p.runs.state import LossScale, OptimizerState


class Backend(Protocol):
    """A Lightning strategy, with access to the whole model and optimiser state however they are sharded."""

    @property
    def strategy(self) -> Strategy: ...

    @property
    def gradient_divisor(self) -> int:
        """What Lightning and the strategy divide a micro-step's gradient by, between them."""
        ...

    def clip_gradients(self, optimizer: torch.optim.Optimizer) -> None: ...

    def gradient_norm(self) -> float:
        """Of the last step, before clipping. Not finite if the gradients were not."""
        ...

    def loss_scale(self) -> LossScale | None: ...

    def restore(self, state: OptimizerState | None) -> None:
        """Called once, when the strategy is set up. None starts afresh."""
        ...

    def whole_model(self) -> M3P:
        """The unsharded model, for work that the ranks do not do in lockstep. All ranks must call it."""
        ...

    def gather(self) -> tuple[dict[str, Tensor], OptimizerState]:
        """Host copies of the fp32 weights and the optimiser's state. All ranks call it; only the main one gets them."""
        ...


def environment(rank_info: RankInfo) -> ClusterEnvironment:
    """Tells Lightning that the ranks exist already, so that it neither starts any nor looks at SLURM."""

    class Started(LightningEnvironment):
        creates_processes_externally = True

        def world_size(self) -> int:
            return rank_info.world_size

        def global_rank(self) -> int:
            return rank_info.rank

        def local_rank(self) -> int:
            return rank_info.local_rank

        def node_rank(self) -> int:
            return rank_info.node_rank

    return Started()


def host_copy(tensor: Tensor) -> Tensor:
    """A copy that the next optimiser step does not change, even when training is on the CPU."""
    return tensor.detach().to("cpu", copy=True)
