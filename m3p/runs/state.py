"""The optimiser's state, in one form for every strategy and number of ranks."""

from dataclasses import dataclass

from torch import Tensor

from m3p.utils.records import Record

MOMENTS = ("exp_avg", "exp_avg_sq")


class LossScale(Record):
    """For fp16. The scale halves on an overflow and doubles after `SCALE_WINDOW` clean steps."""

    scale: float = 2.0**16
    clean_steps: int = 0


SCALE_WINDOW = 1000


@dataclass
class OptimizerState:
    """AdamW's state, with whole tensors on the host."""

    moments: dict[str, Tensor]  # under `exp_avg/NAME` and `exp_avg_sq/NAME`, whole and in fp32
    steps: int  # fewer than the run's, if fp16 overflowed
    loss_scale: LossScale | None
