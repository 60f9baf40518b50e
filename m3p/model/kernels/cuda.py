"""Attention and the vocabulary loss on CUDA. Nothing here reads a value back from the device.

All of it also runs on the `meta` device, so its shapes and operators are tested without a GPU.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad, scaled_dot_product_attention

from m3p.inputs.sequences import ranges, within_window

# Tensor cores need the sides of a matrix product to be multiples of 8, and XLM-R has 250,002 words.
VOCABULARY_MULTIPLE = 64


def has_flash(qkv: Tensor) -> bool:
    """Whether FlashAttention takes this input: half precision, a suitable head width, and Ampere or later."""
    width = qkv.shape[-1]
    fits = qkv.dtype in (torch.bfloat16, torch.float16) and width % 8 == 0 and width <= 128
    return fits and (not qkv.is_cuda or _is_ampere_or_later(qkv.device))


@cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


def flash_attention(qkv: Tensor, cu_seqlens: Tensor, longest: int, dropout: float, window: int | None) -> Tensor:
    """[tokens, 3, heads, head width] to [tokens, heads, head width], in one call to a variable-length kernel."""
    # The public function has no dropout, and may choose cuDNN, whose backward pass is not deterministic.
    # Its window is newer than the oldest torch that m3p takes.
    if dropout or window is not None or torch.are_deterministic_algorithms_enabled():
        inputs = *qkv.unbind(1), cu_seqlens, cu_seqlens, longest, longest
        return torch.ops.aten._flash_attention_forward(
            *inputs,
            dropout,
            is_causal=False,
            return_debug_mask=False,
            window_size_left=window,
            window_size_right=window,
        )[0]
    # Here, as it imports the compiler, which would add a second to every command on a CPU.
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = qkv.transpose(0, 1).contiguous()
    output = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, longest, longest)
    assert isinstance(output, Tensor)
    return output


def padding_plan(lengths: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's row in a padded batch, and the mask of its real tokens, [sequences, 1, 1, longest]."""
    longest = lengths.max()
    rows, real = ranges(longest * np.arange(len(lengths)), lengths), np.arange(longest) < lengths[:, None, None, None]
    return torch.from_numpy(rows).to(device, non_blocking=True), torch.from_numpy(real).to(device, non_blocking=True)


def padded_attention(qkv: Tensor, rows: Tensor, real: Tensor, dropout: float, window: int | None = None) -> Tensor:
    """The same as `flash_attention` for fp32 and older cards, by padding for the attention alone."""
    sequences, _, _, longest = real.shape
    padded = qkv.new_zeros(sequences * longest, *qkv.shape[1:]).index_copy(0, rows, qkv)
    query, key, value = padded.unflatten(0, (sequences, longest)).permute(2, 0, 3, 1, 4)
    # A pad sees every real token, as a softmax over nothing would not be finite.
    mask = real if window is None else real & (within_window(longest, window, qkv.device) | ~real.mT)
    output = scaled_dot_product_attention(query, key, value, mask, dropout)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, rows)


def vocabulary_loss(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy for each row, written for the compiler, which fuses it into a few kernels on the logits."""
    extra = -len(weight) % VOCABULARY_MULTIPLE
    weight, bias = pad(weight.to(hidden.dtype), (0, 0, 0, extra)), pad(bias.float(), (0, extra), value=-torch.inf)
    return cross_entropy(linear(hidden, weight).float() + bias, targets, reduction="none")
