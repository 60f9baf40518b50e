"""A table's figures: mean and standard deviation over seeds, and a paired bootstrap for the difference of two rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from m3p.evaluation.rows import Row
from m3p.retrieval.recall import KS, Hits
from m3p.retrieval.results import LanguageResult
from m3p.utils.errors import UserError
from m3p.utils.languages import select_languages

MEAN = "mean"
DIRECTIONS = ("I2T", "T2I")


class Column(NamedTuple):
    """The mean of some recalls over some languages."""

    title: str
    languages: list[str]
    recalls: list[int]  # places among a result's six, image to text first

    def of(self, recalls: dict[str, np.ndarray]) -> np.ndarray:
        """From each language's [..., 6] to [...]."""
        return np.mean([recalls[code][..., self.recalls].mean(-1) for code in self.languages], 0)


class Cell(NamedTuple):
    """A figure in percent."""

    value: float
    deviation: float | None = None  # the sample standard deviation over seeds
    interval: tuple[float, float] | None = None  # of a difference


class Line(NamedTuple):
    """A row of figures. A language that it has no result in has no cell."""

    name: str
    seeds: int | None  # None for a difference
    cells: list[Cell | None]


@dataclass(frozen=True)
class Table:
    """All that a table shows, in any format."""

    titles: list[str]
    lines: list[Line]

    @classmethod
    def of(
        cls,
        rows: Sequence[Row],
        languages: Sequence[str] | None = None,
        ks: Sequence[int] = (),
        comparisons: Sequence[Sequence[str]] = (),
    ) -> Self:
        """`ks` adds those R@k. Each comparison names two rows, or gives their numbers."""
        columns = _columns(rows, languages, ks)
        lines = [_summary(row, columns) for row in rows]
        lines += [_difference(_find(rows, first), _find(rows, second), columns) for first, second in comparisons]
        return cls([column.title for column in columns], lines)


def _columns(rows: Sequence[Row], wanted: Sequence[str] | None, ks: Sequence[int]) -> list[Column]:
    photos = {code: each.images_sha256 for row in rows for code, each in row.runs[0].items()}
    selected = {each: select_languages(each, photos) for each in wanted or ()}
    if absent := [each for each, codes in selected.items() if not codes]:
        raise UserError(f"No result is in {absent[0]}, only in {', '.join(photos)}.")
    languages = list(dict.fromkeys(chain(*selected.values()) if wanted else photos))
    columns, every = [], list(range(2 * len(KS)))
    for code in languages:
        columns += [
            Column(f"{code} {direction} R@{k}", [code], [side * len(KS) + KS.index(k)])
            for side, direction in enumerate(DIRECTIONS)
            for k in sorted(set(ks))
        ]
        columns.append(Column(f"{code} mR" if ks else code, [code], every))
    # A mean over languages with other photos would mix test sets.
    if len(languages) > 1 and len({photos[code] for code in languages}) == 1:
        columns.append(Column(MEAN, languages, every))
    return columns


def _recalls(results: Sequence[LanguageResult]) -> np.ndarray:
    """[seeds, 6]."""
    return np.array(
        [[side[f"r{k}"] for side in (each.image_to_text, each.text_to_image) for k in KS] for each in results]
    )


def _summary(row: Row, columns: Sequence[Column]) -> Line:
    recalls, cells = {code: _recalls([run[code] for run in row.runs]) for code in row.runs[0]}, list[Cell | None]()
    for column in columns:
        if recalls.keys() >= set(column.languages):
            by_seed = column.of(recalls)
            cells.append(Cell(by_seed.mean(), by_seed.std(ddof=1) if len(by_seed) > 1 else None))
        else:
            cells.append(None)
    return Line(row.name, len(row.runs), cells)


def _difference(first: Row, second: Row, columns: Sequence[Column]) -> Line:
    """Both rows are scored on the same resamples of the photos, each as the mean over its seeds."""
    shared = first.runs[0].keys() & second.runs[0].keys() & {code for each in columns for code in each.languages}
    if not shared:
        raise UserError(f"{first.name} and {second.name} have no language in common to compare.")
    resampled = {code: _resampled(first, code) - _resampled(second, code) for code in shared}
    cells, both = list[Cell | None](), (_summary(row, columns).cells for row in (first, second))
    for column, one, other in zip(columns, *both, strict=True):
        if one and other:
            low, high = np.percentile(column.of(resampled), [2.5, 97.5])
            cells.append(Cell(one.value - other.value, interval=(low, high)))
        else:
            cells.append(None)
    return Line(f"{first.name} vs. {second.name}", None, cells)


def _resampled(row: Row, language: str) -> np.ndarray:
    """[resamples, 6]."""
    stored = [hits for run in row.runs if (hits := run[language].hits)]
    if len(stored) < len(row.runs):
        raise UserError(f"The results of {row.name} do not say which queries hit. Evaluate it again to compare it.")
    return Hits.mean_of([each.unpacked() for each in stored]).resampled().reshape(-1, 2 * len(KS))


def _find(rows: Sequence[Row], name: str) -> Row:
    known = {str(number): row for number, row in enumerate(rows, 1)} | {row.name: row for row in rows}
    if name not in known:
        raise UserError(f"There is no row {name}. Give a number from 1, or one of: {', '.join(r.name for r in rows)}.")
    return known[name]
