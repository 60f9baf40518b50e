"""strategy=ddp: every rank holds the whole model and optimiser. One rank is a plain process."""

import torch
from pytorch_lightning.plugins import MixedPrecision, Precision
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor

from m3p.config import settings
from m3p.distributed.context import DistributedContext
from m3p.model.network import M3P
from m3p.runs.state import MOMENTS, SCALE_WINDOW, LossScale, OptimizerState
from m3p.training.strategies.base import environment, host_copy


class DDPBackend:
    """The `Backend` for `strategy=ddp`."""

    def __init__(
        self,
        model: M3P,
        run: settings.Settings,
        precision: settings.Precision,
        distributed: DistributedContext,
        micro_steps: int,
    ) -> None:
        self._model, self._distributed, self._clip = model, distributed, run.optim.clip
        self._parameters = dict(model.named_parameters())
        self._trained = {name: each for name, each in self._parameters.items() if each.requires_grad}
        self._norm = torch.zeros(())
        self.gradient_divisor = distributed.world_size * micro_steps

        device = distributed.device
        self._scaler = None
        plugin = Precision()
        if precision == "bf16":
            plugin = MixedPrecision("bf16-mixed", device.type)
        elif precision == "fp16":
            self._scaler = torch.amp.GradScaler(device.type, LossScale().scale, growth_interval=SCALE_WINDOW)
            plugin = MixedPrecision("16-mixed", device.type, self._scaler)

        self.strategy: Strategy = SingleDeviceStrategy(device, precision_plugin=plugin)
        if distributed.world_size > 1:
            self.strategy = DDPStrategy(
                parallel_devices=[
                    torch.device("cuda", index) if device.type == "cuda" else device
                    for index in range(distributed.rank_info.local_world_size)
                ],
                cluster_environment=environment(distributed.rank_info),
                precision_plugin=plugin,
                gradient_as_bucket_view=True,
                # Otherwise DDP rearranges its buckets after a process's first step. From three ranks up that changes
                # the order in which gradients are added, so the step after a resume would round differently.
                find_unused_parameters=distributed.world_size > 2
                and (device.type == "cpu" or run.trainer.deterministic),
            )

    def clip_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        # Lightning declines to clip for a fused optimiser, because it leaves the unscaling to that.
        if self._scaler:
            self._scaler.unscale_(optimizer)
        self._norm = torch.nn.utils.clip_grad_norm_(self._trained.values(), self._clip)

    def gradient_norm(self) -> float:
        return self._norm.item()

    def loss_scale(self) -> LossScale | None:
        if self._scaler is None:
            return None
        return LossScale(scale=self._scaler.get_scale(), clean_steps=self._scaler.state_dict()["_growth_tracker"])

    def restore(self, state: OptimizerState | None) -> None:
        if state is None:
            return
        for name, parameter in self._trained.items():
            self.strategy.optimizers[0].state[parameter] = {
                "step": torch.tensor(float(state.steps), device=parameter.device),
                **{moment: state.moments[f"{moment}/{name}"].to(parameter.device, copy=True) for moment in MOMENTS},
            }
        if self._scaler and (saved := state.loss_scale):
            changes = {"scale": saved.scale, "_growth_tracker": saved.clean_steps % SCALE_WINDOW}
            self._scaler.load_state_dict(self._scaler.state_dict() | changes)

    def whole_model(self) -> M3P:
        return self._model

    def gather(self) -> tuple[dict[str, Tensor], OptimizerState]:
        if not self._distributed.is_main:
            return {}, OptimizerState({}, 0, None)
        states = {name: self.strategy.optimizers[0].state[parameter] for name, parameter in self._trained.items()}
        moments = {f"{moment}/{name}": host_copy(state[moment]) for name, state in states.items() for moment in MOMENTS}
        steps = int(next(iter(states.values()))["step"])
        weights = {
            name: host_copy(each) if each.requires_grad else each.detach().cpu()
            for name, each in self._parameters.items()
        }
        return weights, OptimizerState(moments, steps, self.loss_scale())
