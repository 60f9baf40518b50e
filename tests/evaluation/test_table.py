import csv
import io
import json
import re
import statistics
import subprocess

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy.stats import bootstrap

from m3p.cli.main import run
from m3p.evaluation.evaluate import Evaluation
from m3p.retrieval.recall import Hits
from m3p.retrieval.results import ModelFacts, StoredHits
from m3p.utils.errors import UserError
from tests.support import ALONE, compile_latex

IMAGES = 400
NAMES = ["a_b & c", "=1+1", "[x] 50% #1 $y$ {z} ~^\\input{no}", "*a* | <b>--c", "-1", "@sum", 'a,"b"\nc']


@pytest.fixture(scope="module")
def template(exported, data):
    return Evaluation(exported, data, languages=["en"]).run(ALONE)


@pytest.fixture
def write(template, tmp_path, monkeypatch):
    """Writes the results of generated scores, and returns each language's hits. Models share their hard photos."""
    monkeypatch.chdir(tmp_path)
    owners = np.arange(IMAGES).repeat(2)

    def write(file, name, seed=0, skill=2.5, languages=("en", "de"), step=10, changes=None, **language_changes):
        hits, results = {}, {}
        for number, code in enumerate(languages):
            shared = np.random.default_rng(number).normal(size=(len(owners), IMAGES))
            own = np.random.default_rng([seed, number, 1]).normal(0, 0.3, shared.shape)
            hits[code] = its = Hits.from_scores(shared + own + skill * (owners[:, None] == np.arange(IMAGES)), owners)
            by_image, by_caption = (dict(zip(("r1", "r5", "r10"), row, strict=True)) for row in its.recalls())
            fields = {"image_to_text": by_image, "text_to_image": by_caption, "mean_recall": its.mean_recall()}
            fields |= {"images": IMAGES, "hits": StoredHits.of(its, range(IMAGES))} | language_changes
            results[code] = template.languages["en"].model_copy(update=fields)
        model = ModelFacts(name=name, step=step, seed=seed, experiment=str(skill))
        template.model_copy(update={"model": model, "languages": results} | (changes or {})).write(tmp_path / file)
        return hits

    return write


@pytest.fixture
def table(capsys):
    def table(*arguments, format="csv"):
        capsys.readouterr()
        run(["table", "--format", format, *arguments])
        text = capsys.readouterr().out
        return list(csv.DictReader(io.StringIO(text))) if format == "csv" else text

    return table


def test_seeds_make_one_row_with_their_mean_and_deviation(write, table):
    seeds = [write(f"sweep/{seed}/test.json", f"sweep/seed={seed}/", seed, step=seed) for seed in range(3)]
    write("other.json", "other", skill=2, languages=["de"])
    sweep, other = table("sweep", "other.json", "sweep/0/test.json", "--recall-at", "5", "--digits", "6")
    assert (sweep["model"], sweep["seeds"], other["model"], other["en mR"], other["de mR std"]) == (
        "sweep", "3", "other", "", "",
    )  # fmt: skip
    for column, figures in {
        "en mR": [each["en"].mean_recall() for each in seeds],
        "de T2I R@5": [each["de"].recalls()[1, 1] for each in seeds],
        "mean": [(each["en"].mean_recall() + each["de"].mean_recall()) / 2 for each in seeds],
    }.items():
        found = float(sweep[column]), float(sweep[f"{column} std"])
        assert found == pytest.approx((statistics.mean(figures), statistics.stdev(figures)), abs=1e-6)
    assert re.search(r"\| sweep \| 3 \| \d+\.\d ± \d\.\d \|", table("sweep", format="markdown"))


def test_a_difference_has_scipys_paired_interval(write, table):
    better, worse = (
        [write(f"{n}{s}.json", n, s, skill)["en"] for s in range(2)] for n, skill in (("a", 2.6), ("b", 2.5))
    )
    *_, row = table(".", "--compare", "a", "2", "--digits", "3")
    one, other = (
        np.mean([each.image_to_text.mean(1) + each.text_to_image.mean(1) / 2 for each in seeds], 0) * 50
        for seeds in (better, worse)
    )
    expected = bootstrap((one - other,), np.mean, method="percentile", rng=0).confidence_interval
    assert row["model"] == "a vs. b" and float(row["en"]) == pytest.approx((one - other).mean(), abs=1e-3)
    assert (float(row["en low"]), float(row["en high"])) == pytest.approx(expected, abs=0.07)
    assert expected.low > 0 and better[0].interval()[0] < worse[0].interval()[1]  # which only pairing can tell


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images_sha256": "0"}, "other photos or folds in en"),
        ({"captions_sha256": "0"}, "other captions in en"),
        ({"changes": {"split": "val"}, "languages": ["ja"]}, "other splits"),
        ({"seed": 0}, "second result"),
        ({"languages": ["en"]}, "Only some seeds"),
    ],
)
def test_what_does_not_belong_together_is_refused(write, table, changes, message):
    write("a.json", "a")
    write("b.json", "b", **{"seed": 1} | changes)
    with pytest.raises(UserError, match=message):
        table("a.json", "b.json")


def test_real_results_are_read_and_those_of_other_photos_refused(exported, data, table, tmp_path):
    for name, arguments in {"all": [data], "fewer": [data, "--max-images", 9]}.items():
        run(["evaluate", str(exported), *map(str, arguments), "--json", str(tmp_path / f"{name}.json")])
    with pytest.raises(UserError, match="different test sets"):
        table(str(tmp_path))
    stored = json.loads((tmp_path / "all.json").read_text())["languages"]
    assert stored["en"]["captions_sha256"] != stored["de"]["captions_sha256"]
    (row,) = table(str(tmp_path / "all.json"), "--digits", "6")
    assert float(row["ru"]) == pytest.approx(stored["ru"]["mean_recall"], abs=1e-6)
    assert StoredHits(**stored["ru"]["hits"]).unpacked().mean_recall() == pytest.approx(stored["ru"]["mean_recall"])


def test_other_steps_scorings_and_test_sets_get_their_own_rows_and_columns(write, table):
    write("early.json", "run", step=5)
    write("late.json", "run")
    write("late-ja.json", "run", languages=["ja"], images_sha256="other photos")
    write("alone.json", "run", changes={"options": {"scoring": "embeddings"}})
    rows = table(".")
    assert [(row["model"], row["seeds"], bool(row["ja"])) for row in rows] == [
        ("alone", "1", False), ("early", "1", False), ("late", "1", True),
    ]  # fmt: skip
    assert "mean" not in rows[0] and "mean" in table(".", "--languages", "de", "English")[0]
    with pytest.raises(UserError, match="name first"):
        table("--row", "early.json", "late.json")


@pytest.fixture
def awkward_names(write):
    for number, name in enumerate(NAMES):
        write(f"{number}.json", name, skill=2 + number / 10)


def test_names_stay_text_in_csv_and_markdown(awkward_names, table):
    assert [row["model"] for row in table(".")] == [
        NAMES[0], "'=1+1", NAMES[2], NAMES[3], "'-1", "'@sum", 'a,"b" c',
    ]  # fmt: skip

    cells = [each for each in MarkdownIt("js-default").parse(table(".", format="markdown")) if each.type == "inline"]
    assert {child.type for cell in cells for child in cell.children} == {"text"}
    assert [cell.children[0].content for cell in cells[5::5]] == [name.replace("\n", " ") for name in NAMES]


@pytest.mark.browser
def test_names_stay_text_in_latex(awkward_names, table, tmp_path):
    pdf = compile_latex(table(".", "--compare", "1", "2", format="latex"), tmp_path)
    printed = subprocess.run(["pdftotext", "-layout", pdf, "-"], check=True, capture_output=True, text=True).stdout
    # LaTeX's default fonts draw `_` as a rule, and have no straight quotes.
    assert all(part in printed for part in ("b & c", "=1+1", "[x] 50% #1 $y$ {z}", "\\input{no}", "*a* | <b>--c"))
