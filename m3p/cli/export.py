"""m3p export"""

import argparse
from pathlib import Path

from m3p.cli.options import Verbs, add_verb, positive


def add_to(verbs: Verbs) -> None:
    add = add_verb(
        verbs, "export", "write a run's model as one folder: weights, config, tokenizer and card", run
    ).add_argument
    add("run_dir", metavar="RUN", type=Path)
    add("--out", metavar="MODEL", type=Path, required=True)
    add("--step", type=positive, help="default: the best by validation recall, or else the newest")


def run(arguments: argparse.Namespace) -> None:
    from m3p.training.export import export_model

    checkpoint = export_model(arguments.run_dir, arguments.out, arguments.step)
    recall = "" if (found := checkpoint.mean_recall()) is None else f", with a validation mean recall of {found:.1f}"
    print(f"{arguments.out}: the model of step {checkpoint.step}{recall}.")
