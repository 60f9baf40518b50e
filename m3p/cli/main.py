"""The entry point. Verbs import their work lazily, so that --help answers at once."""

import argparse
import logging
import sys
from pathlib import Path

from m3p.cli import (
    baseline,
    demo,
    doctor,
    evaluate,
    export,
    extract,
    import_,
    index,
    inspect,
    prepare,
    report,
    search,
    table,
    train,
)
from m3p.utils.errors import UserError
from m3p.utils.files import url_error

VERBS = (
    demo,
    doctor,
    extract,
    prepare,
    inspect,
    train,
    export,
    import_,
    evaluate,
    table,
    report,
    index,
    search,
    baseline,
)


def run(argv: list[str]) -> None:
    """Run the command `m3p *argv` in this process, and let its errors through."""
    parser = argparse.ArgumentParser(prog="m3p", description="Multilingual multimodal pretraining.")
    verbs = parser.add_subparsers(metavar="COMMAND", required=True)
    for verb in VERBS:
        verb.add_to(verbs)
    arguments, rest = parser.parse_known_args(argv, argparse.Namespace(argv=argv))
    if rest and ("overrides" not in arguments or any(each.startswith("-") for each in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse stops taking settings at the first option among them
        arguments.overrides += rest
    for value in vars(arguments).values():
        if isinstance(value, Path) and (error := url_error(value)):
            raise UserError(f"{error}.")
    arguments.run(arguments)


def main() -> None:
    """The `m3p` program, which prints a user's mistake as a sentence with no traceback."""
    log = logging.getLogger("m3p")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        run(sys.argv[1:])
    except UserError as error:
        sys.exit(f"m3p: {error}")
    except OSError as error:
        if error.strerror is None:
            raise
        sys.exit(f"m3p: {error.filename}: {error.strerror}." if error.filename else f"m3p: {error.strerror}.")
    except KeyboardInterrupt:
        print("m3p: interrupted.", file=sys.stderr)
        sys.exit(130)
