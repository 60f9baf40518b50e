"""What a run reads, what it says of that, and what it keeps when the data set, its init or m3p's settings change."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from m3p.data.storage.dataset import Dataset
from m3p.evaluation.evaluate import Evaluation
from m3p.export.native import export_model
from m3p.ingest.captions import Row, prepare_captions
from m3p.ingest.muse import prepare_dictionary
from m3p.ingest.text import prepare_text
from m3p.retrieval.ranking import Ranking
from m3p.utils.errors import UserError
from tests.support import (
    ALONE,
    assert_identical,
    batch_of,
    builder_for,
    captions_of,
    experiment_for,
    metrics,
    train,
    tuning,
)

TEXT_ONLY = {f"objectives.{name}.enabled": False for name in ("mc_mlm", "mc_mrm", "mc_vlm", "contrastive")}


def add(root, name, lines):
    (path := root.parent / name).write_text("".join(f"{line}\n" for line in lines))
    return prepare_dictionary(path, root) if "-" in name else prepare_text([path], path.stem, root)


def rewrite_record(run, change):
    record = json.loads((run / "run.json").read_text())
    change(record)
    (run / "run.json").write_text(json.dumps(record))


@pytest.fixture(scope="module")
def regional(data, tmp_path_factory):
    """The English training captions, dealt out to four language codes."""
    source, root = Dataset(data), tmp_path_factory.mktemp("regional") / "data"
    codes = ("en", "en_us", "zh_hans", "zh_hant")
    captions = enumerate(source.captions("train", "en"))
    prepare_captions(
        (Row(source.regions.name(i), t, codes[n % 4], "train") for n, (i, t) in captions), data / "regions", root
    )
    for part in ("vocabulary", "text", "dictionaries"):
        shutil.copytree(data / part, root / part)
    return root


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [("en", {"en", "en_us"}), ("English", {"en", "en_us"}), ("en-US", {"en_us"}), ("zh-Hant", {"zh_hant"})],
)
def test_a_language_selects_its_regional_forms(regional, wanted, expected):
    changes = {"data.caption_languages": f"[{wanted}]", "validation.enabled": False, "data.switching.alpha": 0}
    stream = builder_for(regional, changes).streams["pairs"]
    assert {stream[position].language for position in range(50)} == expected


def test_a_regional_form_is_switched_with_its_languages_dictionary_and_a_run_says_what_it_uses(regional):
    changes = {"data.switching.alpha": 1, "data.switching.beta": 1, "data.switching.languages": "[Russian]"}
    changes |= {"data.text_languages": "[DE,spa]", "validation.enabled": False}
    streams = experiment_for(regional, changes).corpus.streams
    assert {each.language for n in range(50) for each in streams["pairs"][n].switches} == {"ru"}
    assert all(streams["pairs"][position].switches for position in range(50))
    assert "in en, en_us (left out: zh_hans, zh_hant)" in streams["pairs"].summary()
    assert "with en-ru (left out: en-de, en-es)" in streams["pairs"].summary()
    assert "lines in de, es (left out: en, ru)" in streams["texts"].summary()


def test_a_run_keeps_what_it_started_with_when_the_data_set_grows(own_data, tmp_path, caplog):
    shutil.rmtree(own_data / "dictionaries" / "en-es")
    add(own_data, "es-en.txt", ["rojo red", "azul blue"])
    train(own_data, tmp_path / "whole")
    train(own_data, tmp_path / "parts", {"trainer.max_steps": 4})
    add(own_data, "fr.txt", [f"un cercle rouge {n}" for n in range(200)])
    add(own_data, "en-fr.txt", ["red rouge"])
    add(own_data, "en-es.txt", ["red colorado"])  # a new run would prefer it to es-en
    train(own_data, tmp_path / "parts")
    assert_identical(tmp_path / "parts", tmp_path / "whole")

    caplog.set_level("INFO", "m3p")
    train(own_data, tmp_path / "new", {"trainer.max_steps": 1})
    assert "code-switched with en-de, en-es, en-fr, en-ru (left out: es-en)" in caplog.text


def test_a_run_from_before_a_setting_existed_behaves_as_it_did(regional, tmp_path):
    now = {"validation.enabled": False, "data.max_text_tokens": 5}
    then = now | {"data.regional_variants": False, "data.split_long_lines": False}
    train(regional, tmp_path / "whole", then)
    train(regional, tmp_path / "old", then | {"trainer.max_steps": 4})

    def forget(record):
        for key in ("regional_variants", "split_long_lines", "shuffle_window"):
            del record["settings"]["data"][key]
        del record["settings"]["objectives"]["tlm"]

    rewrite_record(tmp_path / "old", forget)
    with pytest.raises(UserError, match=r"data\.shuffle_window: was 32, is now 2"):
        train(regional, tmp_path / "old", now | {"data.shuffle_window": 2})
    for steps in (7, 10):
        train(regional, tmp_path / "old", now | {"trainer.max_steps": steps})
    assert_identical(tmp_path / "old", tmp_path / "whole")
    train(regional, tmp_path / "new", now)
    assert metrics(tmp_path / "new")[-1]["loss"] != metrics(tmp_path / "whole")[-1]["loss"]


def test_a_replaced_init_is_refused_and_a_missing_one_is_not_needed(data, plain_run, tmp_path):
    export_model(plain_run, init := tmp_path / "init", 5)
    changes = tuning(init) | {"trainer.max_steps": 2, "validation.enabled": False}
    train(data, tmp_path / "run", changes, verb="finetune")
    shutil.rmtree(init)
    assert train(data, tmp_path / "run", changes | {"trainer.max_steps": 3}, verb="finetune").step == 3
    export_model(plain_run, init, 10)
    with pytest.raises(UserError, match="is no longer the model that the run started from"):
        train(data, tmp_path / "run", changes, verb="finetune")


def test_text_alone_carries_the_image_side_and_the_other_heads_unchanged(data, exported, tmp_path):
    for steps in (2, 4):
        train(data, tmp_path / "run", tuning(exported) | TEXT_ONLY | {"trainer.max_steps": steps})
    export_model(tmp_path / "run", tmp_path / "model")
    before, after = (load_file(each / "model.safetensors") for each in (exported, tmp_path / "model"))
    assert before.keys() == after.keys()
    same = {name for name in before if torch.equal(before[name], after[name])}
    carried = ("embeddings.regions.", "region_head.", "match_head.", "embedding_head.")
    assert same == {name for name in before if name.startswith(carried)}
    assert "reranked" in Evaluation(tmp_path / "model", data, ranking=Ranking(match_weight=0.5)).run(ALONE).protocol


def test_validation_takes_a_caption_with_no_words(data, tmp_path):
    rows = [Row(*each, "en", split) for split in ("train", "val") for each in captions_of(data, split, "en")]
    prepare_captions([*rows[:-1], rows[-1]._replace(caption="")], data / "regions", root := tmp_path / "data")
    shutil.copytree(data / "vocabulary", root / "vocabulary")
    changes = {"objectives.xmlm.enabled": False, "data.switching.alpha": 0, "validation.recall.enabled": True}
    train(root, tmp_path / "run", changes | {"trainer.max_steps": 1})
    assert "" in dict(captions_of(root, "val", "en")).values()
    assert None not in metrics(tmp_path / "run")[0].values()


def test_a_trained_model_refuses_to_score_its_own_training_photos(data, exported):
    with pytest.raises(UserError, match="trained on"):
        Evaluation(exported, data, "train").run(ALONE)


def test_every_piece_of_a_long_line_is_shown_and_the_share_that_is_too_long_is_logged(data, tmp_path):
    changes = TEXT_ONLY | {"data.max_text_tokens": 6, "data.text_languages": "[en]", "data.token_mask_rate": 1}
    builder = builder_for(data, changes)
    stream, tokenizer = builder.streams["texts"], builder.encoding.tokenizer
    line, pieces = max((stream[n] for n in range(len(stream))), key=lambda each: len(each.text)), set()
    for position in (n for n in range(60 * len(stream)) if stream[n] == line):
        pieces.add(tuple(batch_of(builder, texts=range(position, position + 1)).targets["xmlm"].values.tolist()))
    words = tokenizer.encode(line.text, 1000)[1:-1].tolist()
    assert len(words) > 8 and max(map(len, pieces)) <= 4
    assert sorted(token for piece in pieces for token in piece) == sorted(words)

    limit = len(words) * 2 // 3
    limits = {"data.max_text_tokens": limit, "data.max_caption_tokens": limit}
    train(data, tmp_path, limits | {"trainer.max_steps": 3})
    streams, lines = builder_for(data, limits).streams, metrics(tmp_path)
    for name, size in (("texts", 6), ("pairs", 12)):
        long = [len(tokenizer.encode(streams[name][n].text, 1000)) > limit for n in range(3 * size)]
        assert 0 < sum(long) < len(long)
        assert [line[f"truncated/{name}"] for line in lines] == [sum(long[n * size :][:size]) / size for n in range(3)]
