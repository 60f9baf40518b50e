"""What this machine can do."""

import ctypes
import platform
from typing import Literal

import torch

from m3p.utils.cuda import allocated_gpus, cuda_error, gpus_hidden, kernel_error, visible_gpus
from m3p.utils.errors import UserError

Accelerator = Literal["auto", "cuda", "cpu"]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_accelerator(accelerator: Accelerator) -> Literal["cuda", "cpu"]:
    """What training runs on. With `auto`, GPUs that are allocated or visible but unusable are an error."""
    if accelerator == "cpu":
        return "cpu"
    expected = "trainer.accelerator=cuda" if accelerator == "cuda" else allocated_gpus()
    return "cuda" if _can_use_gpu(0, expected, "To train on the CPU, add trainer.accelerator=cpu.") else "cpu"


def default_device(local_rank: int = 0) -> torch.device:
    """This rank's GPU, or the CPU if there is none or CUDA_VISIBLE_DEVICES is empty. An unusable GPU is an error."""
    advice = "To use the CPU, set an empty CUDA_VISIBLE_DEVICES, or for training add trainer.accelerator=cpu."
    if not gpus_hidden() and _can_use_gpu(local_rank, allocated_gpus(), advice):
        return torch.device("cuda", local_rank)
    return torch.device("cpu")


def _can_use_gpu(index: int, expected: str | None, cpu_advice: str) -> bool:
    """False if there is no GPU and no sign of one. `expected` is a reason to expect one, besides its being visible."""
    if error := cuda_error():
        if not (sign := expected or visible_gpus()):
            return False
        error = f"a GPU is expected ({sign}), but {error}"
    elif index < torch.cuda.device_count():  # too few GPUs for the ranks is reported by init_distributed
        error = kernel_error(index)
    if error:
        raise UserError(
            f"CUDA is unusable on {platform.node()}: {error}.\n"
            f"docs/cluster.md says which driver and cards torch needs. {cpu_advice}"
        )
    return True


def device_name(device: torch.device) -> str:
    """The card's model, or "CPU"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 is native here. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def inference_precision(device: torch.device) -> torch.autocast:
    """Autocast to bf16, where the device has it."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))


def tune_cpu() -> None:
    """Trade memory for speed in this process's allocator."""
    # glibc hands large blocks back to the kernel, so each step would fault its tensors in page by page.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def loader_workers(device: torch.device, cores: int) -> int:
    """The default number of loader workers for a rank. On a CPU the model needs the cores more than they do."""
    return 0 if device.type == "cpu" else max(1, min(8, cores - 1))
