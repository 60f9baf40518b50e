"""A model takes its own extractor's regions at any number of views."""

import pytest
import transformers

from m3p.cli.main import run
from m3p.data.storage.dataset import Dataset
from m3p.evaluation.rows import read_rows
from m3p.utils.errors import UserError
from tests.support import save_dual_encoder, starting, train

KINDS = {"plain": "--grid 2", "averaged": "--grid 2 --views 2", "finer": "--grid 1 --views 2"}


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    """A data set of each kind, and a run on the plain one."""
    root = tmp_path_factory.mktemp("views")
    backbone = save_dual_encoder(data, root / "backbone", transformers.SiglipModel)
    for name, options in KINDS.items():
        out = root / f"{name}-regions"
        for command in (
            f"extract {data.parent}/images --detector grid --model {backbone} --image-size 32 {options} --out {out}",
            f"prepare captions {data.parent}/sources/captions.jsonl --regions {out} --out {root / name}",
        ):
            run(command.split())
    changes = starting(backbone) | {"data.switching.alpha": 0, "trainer.max_steps": 1}
    train(root / "plain", root / "run", changes, verb="finetune")
    return root


def evaluate(folder, name, *options):
    run(["evaluate", str(folder / "run"), str(folder / name), "--languages", "en", *map(str, options)])


def test_one_view_is_recorded_as_it_was_before_there_were_more(folder):
    plain, averaged = (Dataset(folder / name).regions.manifest.extractor for name in ("plain", "averaged"))
    assert plain.options.keys() == {"model", "image_size", "grid"} and averaged.options["views"] == 2


def test_results_at_more_views_get_a_row_of_their_own(folder, tmp_path):
    for name in ("plain", "averaged"):
        evaluate(folder, name, "--json", tmp_path / f"{name}.json")
    assert [len(row.runs) for row in read_rows([tmp_path])] == [1, 1]


def test_other_options_must_still_agree(folder):
    with pytest.raises(UserError, match=r"trained on regions from .*grid=2.* are from .*grid=1"):
        evaluate(folder, "finer")


def test_training_photos_are_known_at_any_number_of_views(folder):
    with pytest.raises(UserError, match="trained on 96 of these 96"):
        evaluate(folder, "averaged", "--split", "train")
