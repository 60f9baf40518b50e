"""strategy=zero1|zero2|zero3: DeepSpeed shares out the optimiser, then the gradients, then the weights.

DeepSpeed's own checkpoints are pickles, tied to one stage and number of ranks. Here each tensor is gathered whole
and scattered again instead, so any run resumes under any strategy on any number of ranks.

This file alone touches DeepSpeed's private API. tests/training/test_private_api.py fails if any of it moves.
"""

import logging
import math
import os
from datetime import timedelta
from typing import Any

import torch
from pytorch_lightning.plugins import DeepSpeedPrecision
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor

from m3p.config import settings
from m3p.distributed.context import DistributedContext
from m3p.model.network import M3P, STANDARD_HEADS
from m3p.runs.state import MOMENTS, SCALE_WINDOW, LossScale, OptimizerState
from m3p.training.strategies.base import environment, host_copy

# DeepSpeed's default of 500M values would reserve more memory than the whole model's gradients take.
BUCKET_VALUES = 50_000_000
PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


class _AnyDeviceStrategy(DeepSpeedStrategy):
    def setup_environment(self) -> None:
        # The parent's method differs only in refusing a CPU, where DeepSpeed itself runs well.
        DDPStrategy.setup_environment(self)


def _load_deepspeed(device: torch.device, timeout_minutes: float) -> None:
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    # Only inference uses this kernel. Building it needs a compiler, and a kill meanwhile leaves a lock behind.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if device.type == "cpu":  # DeepSpeed asks for fp16 instructions, but torch does without, as it does under ddp
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    # DeepSpeed would make this group itself, with torch's default timeout.
    deepspeed.utils.groups._WORLD_GROUP = torch.distributed.new_group(timeout=timedelta(minutes=timeout_minutes))


def _config(run: settings.Settings, precision: settings.Precision, model_values: int) -> dict[str, Any]:
    bucket = min(BUCKET_VALUES, model_values + model_values % 2)  # DeepSpeed needs it even
    return {
        "train_micro_batch_size_per_gpu": 1,  # only for DeepSpeed's own statistics
        "gradient_clipping": run.optim.clip,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the host too, with nothing to compile
        "zero_optimization": {
            "stage": int(run.strategy.removeprefix("zero")),
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "offload_optimizer": {"device": "cpu" if run.trainer.offload_optimizer else "none"},
        },
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {
            "enabled": precision == "fp16",
            "initial_scale_power": int(math.log2(LossScale().scale)),
            "loss_scale_window": SCALE_WINDOW,
            "hysteresis": 1,
        },
    }


class ZeroBackend:
    """The `Backend` for `strategy=zero1`, `zero2` and `zero3`."""

    def __init__(
        self,
        model: M3P,
        run: settings.Settings,
        precision: settings.Precision,
        distributed: DistributedContext,
        micro_steps: int,
    ) -> None:
        self._config, self._distributed, self._fp16 = model.config, distributed, precision == "fp16"
        self._heads = model.head_names & STANDARD_HEADS.keys()
        self._trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        # DeepSpeed rounds the model to half precision before it takes its fp32 copy, and keeps none of what is frozen.
        self._exact = {name: each.detach().clone() for name, each in model.named_parameters()}
        # Lightning divides the loss by the number of micro-steps, and then DeepSpeed does so again.
        self.gradient_divisor = distributed.world_size * micro_steps**2

        _load_deepspeed(distributed.device, run.trainer.timeout_minutes)
        self.strategy = _AnyDeviceStrategy(
            config=_config(run, precision, sum(each.numel() for each in self._trained.values())),
            parallel_devices=[
                torch.device(distributed.device.type, index) for index in range(distributed.rank_info.local_world_size)
            ],
            cluster_environment=environment(distributed.rank_info),
            precision_plugin=DeepSpeedPrecision(PRECISIONS[precision]),
            logging_level=logging.ERROR,
        )

    @property
    def _zero(self) -> Any:
        return self.strategy.optimizers[0]

    def _partitions(self) -> list[Tensor]:
        """This rank's flat fp32 shares, which are what the wrapped AdamW updates."""
        zero = self._zero
        return zero.fp32_partitioned_groups_flat if self.strategy.zero_stage_3 else zero.single_partition_of_fp32_groups

    def clip_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        """DeepSpeed clips inside its step."""

    def gradient_norm(self) -> float:
        return math.inf if self._zero.overflow else float(self._zero._global_grad_norm)

    def loss_scale(self) -> LossScale | None:
        if not self._fp16:
            return None
        scaler = self._zero.loss_scaler
        return LossScale(scale=scaler.cur_scale, clean_steps=scaler.cur_iter - scaler.last_overflow_iter - 1)

    def restore(self, state: OptimizerState | None) -> None:
        # AdamW would make its state in the first step, which is too late to fill it.
        for partition in self._partitions():
            self._zero.optimizer.state[partition] = {
                "step": torch.tensor(float(state.steps if state else 0), device=partition.device),
                **{moment: torch.zeros_like(partition) for moment in MOMENTS},
            }
        if not self.strategy.zero_stage_3:
            self._zero._lazy_init_hp_params_optimizer_state()

        for name, parameter in self._trained.items():
            self._scatter(parameter, self._exact.pop(name))
            if state:
                for moment in MOMENTS:
                    self._scatter(parameter, state.moments[f"{moment}/{name}"], moment)
        if self._fp16 and state and state.loss_scale:
            scaler = self._zero.loss_scaler
            scaler.cur_scale, scaler.cur_iter = state.loss_scale.scale, state.loss_scale.clean_steps

    def _scatter(self, parameter: Any, whole: Tensor, moment: str | None = None) -> None:
        """Keep this rank's share of a weight, or of one of its moments."""
        if not self.strategy.zero_stage_3:
            parameter.set_full_hp_param(whole, moment)
            return
        # ZeRO 3's own setter fails when the ranks do not divide the tensor's size.
        size = parameter.ds_tensor.numel()
        share = whole.flatten()[size * self._distributed.rank :][:size]
        self._zero.set_local_hp_param(torch.cat([share, share.new_zeros(size - len(share))]), parameter, moment)

    @torch.no_grad()
    def whole_model(self) -> M3P:
        from deepspeed.utils import safe_get_full_fp32_param

        with self._distributed.device:
            model = M3P(self._config, sorted(self._heads))
        for name, parameter in model.named_parameters():
            parameter.copy_(self._exact[name] if name in self._exact else safe_get_full_fp32_param(self._trained[name]))
        return model.eval()

    def gather(self) -> tuple[dict[str, Tensor], OptimizerState]:
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        weights = dict(self._exact)
        moments: dict[str, Tensor] = {}
        for name, parameter in self._trained.items():
            weight = safe_get_full_fp32_param(parameter)
            whole = {f"{moment}/{name}": safe_get_full_optimizer_state(parameter, moment) for moment in MOMENTS}
            if self._distributed.is_main:
                weights[name] = host_copy(weight)
                moments |= {label: host_copy(value) for label, value in whole.items()}
        steps = int(self._zero.optimizer.state[self._partitions()[0]]["step"])
        return weights, OptimizerState(moments, steps, self.loss_scale())
