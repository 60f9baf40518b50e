"""m3p inspect"""

import argparse
import shlex
from pathlib import Path

from m3p.cli.options import PAGE_MARK, Verbs, add_verb, up_to
from m3p.utils.errors import UserError
from m3p.utils.files import check_output, write_text


def add_to(verbs: Verbs) -> None:
    add = add_verb(verbs, "inspect", "count, measure and verify a data set", run).add_argument
    add("data", metavar="DATA", type=Path)
    add("--tokenizer", metavar="MODEL", help="any model's (default: DATA's vocabulary, or else XLM-R's)")
    add("--no-checksums", action="store_true", help="do not read every shard")
    add("--html", metavar="FILE", type=Path, help="also write a page of training samples")
    add("--samples", type=up_to(1000), default=24, help="on that page (default: %(default)s)")
    add("--images", metavar="DIR", type=Path, help="its photos (default: where m3p extract found them)")
    add("--settings", type=shlex.split, default=[], help="of pretraining, such as 'data.switching.beta=0.8 seed=1'")


def run(arguments: argparse.Namespace) -> None:
    check_output(arguments.html, PAGE_MARK)

    from m3p.data.storage.dataset import Dataset
    from m3p.inspection.checksums import verify
    from m3p.inspection.settings import inspection_settings
    from m3p.inspection.summary import Summary
    from m3p.runs.naming import tokenizer_of

    dataset = Dataset(arguments.data)
    if not (dataset.has_captions() or dataset.text_languages() or dataset.language_pairs()):
        raise UserError(f"{dataset.root} has no captions and no text. Add some with m3p prepare.")
    settings = inspection_settings(dataset, arguments.settings)
    if not arguments.no_checksums:
        print(f"Checksums: all {verify(dataset):,} files are valid.", flush=True)

    name = arguments.tokenizer or (None if (dataset.root / "vocabulary").exists() else settings.model.init)
    tokenizer = tokenizer_of(name) if name else dataset.tokenizer()
    print(f"Tokenizer: {name or dataset.root / 'vocabulary'}.")
    for section in Summary(dataset, tokenizer, settings.data).sections():
        print(f"\n{section}", flush=True)
    if arguments.html:
        from m3p.reports.samples import render_samples

        page, not_found = render_samples(settings, tokenizer, arguments.samples, arguments.images)
        write_text(arguments.html, page)
        print(
            f"\nWrote {arguments.html}." + f" {not_found} of its photos were not found; see --images." * bool(not_found)
        )
