"""m3p export"""

import argparse
from pathlib import Path

from m3p.cli.options import MODEL_HELP, STEP_HELP, Verbs, add_verb, positive
from m3p.utils.files import refuse_taken

FORMATS = ("m3p", "transformers", "sentence-transformers")


def add_to(verbs: Verbs) -> None:
    add = add_verb(verbs, "export", "write a model as one folder, for m3p or for another library", run).add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--out", metavar="DIR", type=Path, required=True)
    add("--format", choices=FORMATS, default="m3p", help="the others hold only the text encoder (default: m3p)")
    add("--step", type=positive, help=STEP_HELP)


def run(arguments: argparse.Namespace) -> None:
    refuse_taken(arguments.out)
    if arguments.format == "m3p":
        from m3p.export.native import export_model as export
    elif arguments.format == "transformers":
        from m3p.export.checkpoint import export_transformers as export
    else:
        from m3p.export.sentence_embedder import export_sentence_transformers as export

    model = export(arguments.model, arguments.out, arguments.step)
    what = f"the model of step {origin.step}" if (origin := model.origin()) else f"the model {arguments.model}"
    if model.checkpoint and (recall := model.checkpoint.mean_recall()) is not None:
        what += f", with a validation mean recall of {recall:.1f}"
    left_out = "" if arguments.format == "m3p" else " Its README.md says what was left out."
    print(f"{arguments.out}: {what}.{left_out}")
