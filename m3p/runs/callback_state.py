"""Callbacks' state in a safetensors file: tensors as they are, and all around them as JSON. Nothing is pickled."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from m3p.model.folder import save_tensors
from m3p.utils.errors import UserError

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


class EncodedState(NamedTuple):
    """A copy of some state, which later changes to that state do not reach."""

    structure: str
    tensors: dict[str, Tensor]

    def write(self, path: Path) -> None:
        save_tensors(self.tensors, path, {"structure": self.structure})


def encode_state(state: dict[str, Any]) -> EncodedState:
    """Refuses what is not a plain value, a tensor, an array, or a dict, list, tuple or set of those."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, where: str) -> Any:
        if isinstance(value, Tensor | np.ndarray | np.generic) and getattr(value.dtype, "kind", "f") in "biuf":
            copy = value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else torch.tensor(np.array(value))
            tensors[name := str(len(tensors))] = copy.contiguous()
            return {"tensor" if isinstance(value, Tensor) else "array": name}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, dict):
            return {"dict": [[encode(key, where), encode(each, f"{where}[{key!r}]")] for key, each in value.items()]}
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: [encode(each, where) for each in value]}
        raise UserError(
            f"{where} is a {type(value).__name__}, which cannot be saved without a pickle. "
            "Keep a callback's state in numbers, strings, tensors, arrays, lists and dicts."
        )

    return EncodedState(json.dumps(encode(state, "checkpoint")), tensors)


def read_state(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:

        def decode(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            ((kind, content),) = value.items()
            if kind in ("tensor", "array"):
                tensor = file.get_tensor(content).clone()
                return tensor if kind == "tensor" else tensor.numpy()[()]
            if kind == "dict":
                return {decode(key): decode(each) for key, each in content}
            return _SEQUENCES[kind](map(decode, content))

        return decode(json.loads(file.metadata()["structure"]))
