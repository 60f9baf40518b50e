"""The plan of an extraction, which lies beside its regions."""

from pathlib import Path

from m3p.inputs.extractor import ExtractorInfo
from m3p.utils.records import Stored

PLAN = "plan.json"


class Plan(Stored):
    """What every process that writes to one folder must agree on."""

    format: str = "m3p-extraction"
    version: int = 1
    extractor: ExtractorInfo
    photos: str  # the number of source files, and a hash of their names
    shard_size: int
    folder: str  # of the photos, for showing them. It may differ, as machines mount it in different places.


def photo_folder(regions: Path) -> Path | None:
    """Where the photos were when these regions were extracted."""
    return Path(Plan.read(regions / PLAN).folder) if (regions / PLAN).exists() else None
