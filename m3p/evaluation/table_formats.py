"""A table as Markdown, LaTeX or CSV. In each of them a name stays text, whatever characters it has."""

import csv
import io
import re
from collections.abc import Callable

from m3p.evaluation.table import Cell, Table

_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # After the line break before it, `[` and `*` would be read as that command's options.
        **{character: f"{{{character}}}" for character in "[]*`"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def markdown(table: Table, digits: int) -> str:
    head, *body = _cells(table, lambda text: re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text), digits, "{}", " ± ")
    rows = [head, ["---", *["---:"] * (len(head) - 1)], *body]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def latex(table: Table, digits: int) -> str:
    """A `tabular` that needs no package."""
    rows = _cells(table, lambda text: re.sub("-(?=-)", "-{}", text.translate(_LATEX)), digits, "${}$", r" \pm ")
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]) + "\n"


def comma_separated(table: Table, digits: int) -> str:
    """Each number has a field of its own."""
    parts = ["", " std", *([" low", " high"] if any(line.seeds is None for line in table.lines) else [])]
    writer = csv.writer(output := io.StringIO(), lineterminator="\n")
    writer.writerow(["model", "seeds", *(_no_formula(title + part) for title in table.titles for part in parts)])
    for name, seeds, cells in table.lines:
        numbers = [(*cell[:2], *(cell.interval or (None, None))) if cell else [None] * 4 for cell in cells]
        fields = ["" if each is None else f"{each:z.{digits}f}" for its in numbers for each in its[: len(parts)]]
        writer.writerow([_no_formula(name), seeds, *fields])
    return output.getvalue()


FORMATS = {"markdown": markdown, "latex": latex, "csv": comma_separated}


def _cells(table: Table, escape: Callable[[str], str], digits: int, maths: str, plus_minus: str) -> list[list[str]]:
    """The header, and then each line. `maths` wraps a figure."""

    def figure(cell: Cell) -> str:
        if cell.interval:
            difference, low, high = (f"{each:+z.{digits}f}" for each in (cell.value, *cell.interval))
            return f"{maths.format(difference)} {maths.format(f'({low}, {high})')}"
        return maths.format(plus_minus.join(f"{each:.{digits}f}" for each in cell[:2] if each is not None))

    rows = [["model", "seeds", *(escape(_one_line(title)) for title in table.titles)]]
    for name, seeds, cells in table.lines:
        rows.append([escape(_one_line(name)), str(seeds or ""), *(figure(cell) if cell else "" for cell in cells)])
    return rows


def _one_line(text: str) -> str:
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def _no_formula(text: str) -> str:
    """A spreadsheet takes what follows an apostrophe as text."""
    return re.sub(r"^(?=[=+@-])", "'", _one_line(text))
