"""m3p export"""

import argparse
from importlib import import_module
from pathlib import Path

from m3p.cli.options import MODEL_HELP, STEP_HELP, Verbs, add_verb, positive
from m3p.utils.files import refuse_taken

# The module of m3p.export, and its function.
FORMATS = {
    "m3p": ("native", "export_model"),
    "transformers": ("checkpoint", "export_transformers"),
    "sentence-transformers": ("sentence_embedder", "export_sentence_transformers"),
}


def add_to(verbs: Verbs) -> None:
    add = add_verb(verbs, "export", "write a model as one folder, for m3p or for another library", run).add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--out", metavar="DIR", type=Path, required=True)
    add("--format", choices=FORMATS, default="m3p", help="the others hold only the text encoder (default: m3p)")
    add("--step", type=positive, help=STEP_HELP)


def run(arguments: argparse.Namespace) -> None:
    refuse_taken(arguments.out)
    module, function = FORMATS[arguments.format]
    model = getattr(import_module(f"m3p.export.{module}"), function)(arguments.model, arguments.out, arguments.step)
    what = f"the model of step {origin.step}" if (origin := model.origin()) else f"the model {arguments.model}"
    if model.checkpoint and (recall := model.checkpoint.mean_recall()) is not None:
        what += f", with a validation mean recall of {recall:.1f}"
    left_out = "" if arguments.format == "m3p" else " Its README.md says what was left out."
    print(f"{arguments.out}: {what}.{left_out}")
