"""The card of a run's model, which says what it was trained on and how it scored."""

from pathlib import Path
from typing import Any

from m3p.model.card import literal, model_card, read_card
from m3p.model.config import ModelConfig
from m3p.model.folder import CONFIG, stored_heads
from m3p.runs.checkpoints import Checkpoint
from m3p.runs.record import INIT_CARD, RECORD, RunRecord, read_metrics
from m3p.utils.records import read_record


def run_card(run_dir: Path, checkpoint: Checkpoint) -> str:
    run, config = RunRecord.read(run_dir / RECORD), read_record(ModelConfig, checkpoint.folder / CONFIG)
    data, init = run.settings["data"], run.settings["model"]["init"]
    roots = [data["root"]] if data["root"] else [source["root"] for source in data["sources"].values()]
    names = ", ".join(literal(Path(root).name) for root in roots)
    training = [
        f"- Started from {literal(_public_name(init)) if init else 'random weights'}.",
        f"- {checkpoint.step:,} steps on {names}, with seed {run.settings['seed']}.",
        *(f"- Stream `{name}`: {summary}." for name, summary in (run.streams or {}).items()),
        f"- The data's fingerprints: {', '.join(f'{part} `{digest}`' for part, digest in run.data.items())}.",
    ]
    languages = run.languages or _languages_of_version_1(run, config)
    sections = {"Training": training, "Scores": _scores(read_metrics(run_dir), checkpoint.step)}
    codes, earlier = (code.partition("_")[0] for code in languages), read_card(run_dir / INIT_CARD)
    return model_card(config, codes, sections, earlier, stored_heads(checkpoint.folder))


def _languages_of_version_1(run: RunRecord, config: ModelConfig) -> list[str]:
    """Such a record does not list them."""
    paired = run.settings["data"]["caption_languages"] if "captions" in run.data else []
    switched = [part.partition("/")[2].split("-") for part in run.data if part.startswith("dictionaries/")]
    return [*config.languages, *paired, *(code for both in switched for code in both)]


def _public_name(init: str) -> str:
    """A card gets published, so it keeps a hub name whole, but only the end of a path."""
    return Path(init).name if init.count("/") > 1 else init


def _scores(metrics: list[dict[str, Any]], step: int) -> list[str]:
    if not (validated := [line for line in metrics if line["step"] <= step and "val/loss" in line]):
        return ["The run did not validate. `m3p evaluate` measures retrieval."]
    line = validated[-1]
    rows = [
        f"| {name.removeprefix('val/')} | {value:.{1 if 'recall' in name else 3}f} |"
        for name, value in line.items()
        if name.startswith("val/") and value is not None
    ]
    where = f"On the validation split, at step {line['step']:,}. `m3p evaluate` measures the test split."
    return [where, "", "| measure | value |", "| --- | --- |", *rows]
