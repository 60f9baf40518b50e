"""Pieces that the verbs' parsers share."""

import argparse
from collections.abc import Callable
from typing import TypeAlias

Verbs: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

PAGE_MARK = '<meta name="generator" content="m3p">'
MODEL_HELP = "a model's folder, a run, a checkpoint or a hub name"
STEP_HELP = "of a run (default: the best by validation recall, or else the newest)"


def add_verb(
    verbs: Verbs, name: str, summary: str, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    """Add the subcommand `name`, which calls `run`, and return its parser."""
    parser = verbs.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(run=run)
    return parser


def positive(text: str) -> int:
    """The argument type for a whole number above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def up_to(limit: int) -> Callable[[str], int]:
    """The argument type for a whole number from 1 to `limit`."""

    def limited(text: str) -> int:
        if positive(text) > limit:
            raise argparse.ArgumentTypeError(f"{text} is past the limit of {limit:,}")
        return int(text)

    return limited


def share(text: str) -> float:
    """The argument type for a number from 0 to 1."""
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return float(text)


def weight(text: str) -> float:
    """The argument type for a finite number from 0 up."""
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number from 0 up")
    return float(text)
