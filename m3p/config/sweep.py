"""A sweep: one run for each combination of the values that Hydra's `--multirun` syntax lists."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple

from m3p.config.compose import load_settings, sweep_values
from m3p.utils.errors import UserError

MOST_RUNS = 1000  # the most that a SLURM array takes by default
LONGEST_NAME = 200  # of a folder, in bytes


class SweepRun(NamedTuple):
    """One run of a sweep."""

    folder: Path
    overrides: list[str]  # which start or resume it by itself


class Sweep(Sequence[SweepRun]):
    """The last key varies fastest. Getting a run checks its settings."""

    def __init__(self, verb: str, overrides: Sequence[str]) -> None:
        self._verb = verb
        self._values = dict(sweep_values(override, MOST_RUNS + 1) for override in overrides)
        if prod(map(len, self._values.values())) > MOST_RUNS:
            raise UserError(f"A sweep can have at most {MOST_RUNS:,} runs.")
        self._runs = [dict(zip(self._values, chosen, strict=True)) for chosen in product(*self._values.values())]
        if not self._runs:
            raise UserError(f"{next(key for key, values in self._values.items() if not values)} lists no values.")
        # The seed is always in a name, and last, so that a sweep can gain seeds without moving its runs.
        swept = sorted(key for key, its in self._values.items() if f"{key}={its[0]}" not in overrides and key != "seed")
        self._names = [[_part(key, run[key]) for key in swept] for run in self._runs]
        taken = Counter((*name, run.get("seed")) for name, run in zip(self._names, self._runs, strict=True))
        if max(taken.values()) > 1:
            raise UserError("Two runs of this sweep would share a folder. List each value once.")

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, number: int) -> SweepRun:  # type: ignore[override]
        overrides = [f"{key}={value}" for key, value in self._runs[number].items()]
        settings = load_settings(self._verb, overrides)
        name = "+".join(self._names[number])
        if len(name.encode()) > LONGEST_NAME:
            name = hashlib.sha256(name.encode()).hexdigest()[:16]
        folder = settings.run_dir / f"{name}+seed={settings.seed}".removeprefix("+")
        return SweepRun(folder, [*(each for each in overrides if not each.startswith("run_dir=")), f"run_dir={folder}"])


def _part(key: str, value: str) -> str:
    """`KEY=VALUE`, in characters that need no quoting in a shell or in another sweep."""
    return "=".join(re.sub(r"[^\w.-]+", "_", each).strip("_") for each in (key, value))
