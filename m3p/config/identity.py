"""Which settings make a run the experiment that it is."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from m3p.config.settings import flatten

# These decide the samples, the model or which checkpoint is best. With one changed, it would be another experiment.
FIXED = ("seed", "model.", "data.", "streams.", "objectives.", "batch.", "validation.recall.")
# A set that selects the best checkpoint is held fixed by its fingerprint instead.
NOT_FIXED = ("batch.per_device", "validation.recall.sets.")
# The data is known by its fingerprint, so it may move.
is_free = re.compile(r"run_dir|data\.workers|data\.(sources\.\w+\.)?root").fullmatch


def is_fixed(key: str) -> bool:
    return key.startswith(FIXED) and not key.startswith(NOT_FIXED)


def without_seed(name: str) -> str:
    """A path without the part by which a sweep tells its seeds apart: `DIR/a=1+seed=0` gives `DIR/a=1`."""
    return re.sub(r"[/+]seed=\d+(?=/|$)", "", name)


def experiment_digest(settings: Mapping[str, Any], data: Mapping[str, str]) -> str:
    """The same for runs that differ only in their seed, or in how they were run. `data` is their fingerprint."""
    deciding = {
        key: without_seed(value) if key == "model.init" and value else value
        for key, value in flatten(settings).items()
        if (is_fixed(key) or key.startswith(("optim.", "trainer.max_steps"))) and key != "seed" and not is_free(key)
    }
    return hashlib.sha256(json.dumps([deciding, data], sort_keys=True).encode()).hexdigest()[:16]
