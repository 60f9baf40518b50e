"""Results files as the rows of a table: one row for an experiment, with a result for each seed and language."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple, Self

from m3p.config.identity import without_seed
from m3p.retrieval.results import LanguageResult, ModelFacts, Results
from m3p.utils.errors import UserError

log = logging.getLogger(__name__)

_MARK = json.dumps(Results.model_fields["format"].default).encode()


class ResultsFile(NamedTuple):
    """What `m3p evaluate --json` wrote."""

    path: Path
    results: Results

    @property
    def model(self) -> ModelFacts:
        """A file of version 1 does not say, so it goes by its own name."""
        return self.results.model or ModelFacts(name=str(self.path.with_suffix("")))

    @property
    def run(self) -> object:
        """What tells it from the other runs of its row."""
        return self.model.name if self.model.seed is None else self.model.seed


@dataclass(frozen=True)
class Row:
    """An experiment's results, by run and then by language. A run may have files of several test sets."""

    name: str
    runs: list[dict[str, LanguageResult]]

    @classmethod
    def of(cls, name: str, files: Sequence[ResultsFile]) -> Self:
        runs: dict[object, dict[str, LanguageResult]] = {}
        for file in files:
            languages = runs.setdefault(file.run, {})
            if twice := languages.keys() & file.results.languages.keys():
                raise UserError(
                    f"{file.path} is a second result in {min(twice)} for one seed of {name}. Leave it out, or give it "
                    "a --row of its own."
                )
            languages |= file.results.languages
        if uneven := [code for code, n in Counter(c for run in runs.values() for c in run).items() if n < len(runs)]:
            raise UserError(f"Only some seeds of {name} have a result in {uneven[0]}. Evaluate them all alike.")
        if len({file.model.experiment for file in files} - {None}) > 1:
            log.warning("The runs of %s differ in more than their seed, but are averaged as you asked.", name)
        return cls(name, list(runs.values()))


def read_rows(paths: Sequence[Path], named: Sequence[tuple[str, Sequence[Path]]] = ()) -> list[Row]:
    """The rows that `paths` fall into, and then those that the user has `named`."""
    loose, groups = _read(paths), [(name, _read(its)) for name, its in named]
    _check_same_test([*loose, *(file for _, files in groups for file in files)])
    rows = [Row.of(name, files) for name, files in [*_with_names(list(_experiments(loose))), *groups]]
    if twice := [name for name, count in Counter(row.name for row in rows).items() if count > 1]:
        raise UserError(f"Two rows are called {twice[0]}. Name each with --row NAME RESULTS.")
    return rows


def _read(paths: Iterable[Path]) -> list[ResultsFile]:
    """A folder stands for all the results in it, at any depth."""
    files: dict[Path, ResultsFile] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no {path}. m3p evaluate --json writes results.")
        found = sorted(filter(_holds_results, path.rglob("[!.]*.json"))) if path.is_dir() else [path]
        if not found:
            raise UserError(f"{path} holds no results. m3p evaluate --json writes them.")
        files |= {each.resolve(): ResultsFile(each, Results.read(each)) for each in found}
    for file in files.values():
        if (overlap := file.results.training_overlap) and overlap.images:
            log.warning("%s: %s", file.path, overlap.note)
    return list(files.values())


def _holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(4096).replace(b"\0", b"")  # the zeros are UTF-16's


def _check_same_test(files: Sequence[ResultsFile]) -> None:
    """All are of one split, and each language has one set of photos and captions."""
    first: dict[tuple[str, str], tuple[Path, object]] = {}
    for path, results in files:
        facts: dict[tuple[str, str], object] = {("splits", ""): results.split}
        for code, each in results.languages.items():
            facts |= {
                ("photos or folds", f" in {code}"): each.images_sha256,
                ("numbers of captions", f" in {code}"): each.captions,
                ("captions", f" in {code}"): each.captions_sha256,
            }
        for (what, where), value in facts.items():
            if value is not None and (earlier := first.setdefault((what, where), (path, value)))[1] != value:
                raise UserError(
                    f"{earlier[0]} and {path} are of different test sets: they have other {what}{where}. "
                    "Make a table for each."
                )


def _experiments(files: Sequence[ResultsFile]) -> Iterator[list[ResultsFile]]:
    """Results belong together if their runs differ only in the seed, and they were scored in the same way."""
    groups: dict[object, list[ResultsFile]] = {}
    for file in files:
        key = file.model.experiment or file.model.name, *sorted((file.results.options or {}).items())
        groups.setdefault(key, []).append(file)
    for group in groups.values():
        # Each seed has its own best step. But several steps of one seed are a learning curve, with a row for each.
        steps = {(file.run, file.model.step) for file in group}
        is_curve = len(steps) > len({run for run, _ in steps})
        by_step: dict[int | None, list[ResultsFile]] = {}
        for file in group:
            by_step.setdefault(file.model.step if is_curve else None, []).append(file)
        yield from by_step.values()


def _with_names(groups: Sequence[list[ResultsFile]]) -> list[tuple[str, list[ResultsFile]]]:
    """By their models, or by their files if that leaves two alike."""
    names = [_shared(file.model.name for file in group) for group in groups]
    return [
        (name if names.count(name) == 1 else _shared(str(file.path.with_suffix("")) for file in group), group)
        for name, group in zip(names, groups, strict=True)
    ]


def _shared(names: Iterable[str]) -> str:
    """What the names of an experiment's runs have in common: `run-0` and `run-1` give `run`."""
    distinct = list(dict.fromkeys(without_seed(name.rstrip("/")) for name in names))
    start = commonprefix(distinct)  # noqa: RUF071 - these are labels, so by characters
    return start if len(distinct) == 1 else start.rstrip("-_=/. ") or distinct[0]
