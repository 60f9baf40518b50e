"""torch.compile as the model uses it. This file alone touches the compiler's private API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from m3p.utils.errors import UserError, first_line

Compiler = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def inductor(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiles a function of [rows, ...] tensors, once for any number of rows."""
    torch._dynamo.config.optimize_ddp = False  # gradients already come a layer at a time
    torch._dynamo.config.recompile_limit = 64  # with and without gradients, for a few ranges of size
    options: dict[str, Any] = {
        "pattern_matcher": False,  # it would put each bias back into its matrix product
        "cpp.use_decompose_tanh": True,  # on a CPU, SigLIP's GELU is three times as quick through exp
    }
    return torch.compile(function, fullgraph=True, options=options)


def mark_rows_dynamic(*tensors: Any) -> None:
    """Tells the compiler that the first dimension of these tensors changes from call to call."""
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)


@contextmanager
def explaining_the_compiler() -> Iterator[None]:
    """Turns a failure to compile into advice."""
    from torch._dynamo.exc import TorchDynamoException

    try:
        yield
    except TorchDynamoException as error:
        raise UserError(
            f"Compiling failed: {first_line(error)}\nIt needs a C++ compiler and Python's headers. To train without "
            "it, more slowly, add trainer.compile=false."
        ) from None
