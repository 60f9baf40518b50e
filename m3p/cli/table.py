"""m3p table"""

import argparse
import os
from pathlib import Path

from m3p.cli.options import Verbs, add_verb, up_to
from m3p.utils.errors import UserError


def add_to(verbs: Verbs) -> None:
    add = add_verb(verbs, "table", "print results as a table, with means over seeds", run).add_argument
    add("results", metavar="RESULTS", type=Path, nargs="*", help="files of m3p evaluate --json, or folders of them")
    add("--format", choices=("markdown", "latex", "csv"), default="markdown", help="default: %(default)s")
    add(
        "--row",
        metavar=("NAME", "RESULTS"),
        nargs="+",
        action="append",
        default=[],
        help="a row with a name of your own, and its seeds' results",
    )
    add("--languages", nargs="+", help="the columns, in this order (default: all)")
    add(
        "--recall-at",
        metavar="K",
        type=int,
        nargs="+",
        choices=(1, 5, 10),
        default=[],
        help="add R@K in both directions; K is 1, 5 or 10",
    )
    add(
        "--compare",
        metavar=("A", "B"),
        nargs=2,
        action="append",
        default=[],
        help="add A minus B, with a 95%% paired bootstrap interval; each is a row's name, or its number from 1",
    )
    add("--digits", type=up_to(6), default=1, help="after the point (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    if not (arguments.results or arguments.row):
        raise UserError("Name some RESULTS, before any option. m3p evaluate --json writes them.")
    if bad := [name for name, *files in arguments.row if not files or os.path.isfile(name)]:  # noqa: PTH113
        raise UserError(f"--row {bad[0]}: give the row's name first, and then its results.")

    from m3p.evaluation.rows import read_rows
    from m3p.evaluation.table import Table
    from m3p.evaluation.table_formats import FORMATS

    rows = read_rows(arguments.results, [(name, list(map(Path, files))) for name, *files in arguments.row])
    table = Table.of(rows, arguments.languages, arguments.recall_at, arguments.compare)
    print(FORMATS[arguments.format](table, arguments.digits), end="")
