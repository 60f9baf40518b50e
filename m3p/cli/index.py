"""m3p index"""

import argparse
from pathlib import Path

from m3p.cli.options import MODEL_HELP, Verbs, add_verb


def add_to(verbs: Verbs) -> None:
    add = add_verb(
        verbs, "index", "make a folder of photos searchable; again, it reads only what changed", run
    ).add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("images", metavar="IMAGES", type=Path, help="a folder of photos, at any depth")
    add("--out", metavar="INDEX", type=Path, required=True)


def run(arguments: argparse.Namespace) -> None:
    from m3p.inference.index import update_index
    from m3p.utils.hardware import tune_cpu

    tune_cpu()
    changes = update_index(arguments.model, arguments.images, arguments.out)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in changes._asdict().items())
    print(f"{arguments.out}: {changes.read + changes.unchanged:,} photos ({counts}).")
