"""m3p demo"""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

from m3p.cli.options import Verbs, add_verb


def add_to(verbs: Verbs) -> None:
    parser = add_verb(verbs, "demo", "run the whole pipeline on generated scenes, offline, in a few minutes", run)
    parser.add_argument("--out", metavar="DIR", type=Path, default=Path("m3p-demo"), help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    from m3p.demo.pipeline import make_data, train_and_evaluate
    from m3p.inference.index import update_index

    out: Path = arguments.out
    print("1/3 Generating scenes, extracting their regions and preparing a data set.", flush=True)
    data = make_data(out)
    print("2/3 Pretraining and fine-tuning. Only English captions are paired with images.", flush=True)
    plain = train_and_evaluate(data, out / "without-switching", ["data.switching.alpha=0"])
    print("3/3 The same again, with code-switching.", flush=True)
    switched = train_and_evaluate(data, out, [])
    update_index(out / "model", out / "images", out / "index")

    print(f"The model is in {out / 'model'}, and its figures are in {out / 'results.json'}.")
    print("\nRetrieval among generated scenes that training never saw.")
    print(f"\nWithout code-switching:\n{plain.table()}\n\nWith code-switching:\n{switched.table()}")
    print(f"\nSearch {out / 'images'} for a colour and a shape, in English, German, Spanish or Russian:")
    print(shlex.join([_program(), "search", str(out / "index"), "blaues Quadrat", "--html", str(out / "hits.html")]))


def _program() -> str:
    """`make demo` runs it from an environment that is not on the PATH."""
    beside_python = Path(sys.executable).with_name("m3p")
    return str(beside_python) if beside_python.exists() and shutil.which("m3p") != str(beside_python) else "m3p"
