"""A model's README.md, as the Hugging Face hub shows it."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from m3p.model.config import ModelConfig
from m3p.model.network import EMBEDDING_HEAD, MATCH_HEAD

TITLE = "# An M3P model"
SUMMARY = "For image-text retrieval across languages. Load it with `m3p.Retriever.from_pretrained`."


def literal(text: object) -> str:
    """The text as a Markdown code span, in which nothing is interpreted."""
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def read_card(path: Path) -> str | None:
    """A card's text, or None if there is no such file."""
    return path.read_text("utf-8", "replace") if path.exists() else None


def model_card(
    config: ModelConfig,
    languages: Iterable[str],
    sections: Mapping[str, Sequence[str]],
    earlier: str | None = None,
    heads: Collection[str] = (MATCH_HEAD,),
) -> str:
    """The card of a model with these `heads`; by default, that of an imported model.

    `sections` holds lines of Markdown by their heading. `earlier` is the card of the model that it started from.
    """
    if earlier:
        languages = [*languages, *listed_languages(earlier)]
        sections = {**sections, "The model that it started from": quoted(earlier)}
    fusion = "It has a matching head." if MATCH_HEAD in heads else "It has no matching head to rerank with."
    if {MATCH_HEAD, EMBEDDING_HEAD} <= set(heads):
        fusion = f"It has a matching head, whose weight in reranking is {config.match_weight:g}."
    if config.concat:
        fusion = (
            f"This is the concatenation baseline: the text, at weight {config.concat.alpha:g}, beside the "
            f"{config.concat.pooling} of the regions."
        )
    model = [
        f"- {config.layers} layers of width {config.width}. {fusion}",
        f"- Objectives: {', '.join(config.objectives)}.",
        f"- Regions: {literal(config.extractor) if config.extractor else 'none'}.",
    ]
    if config.hubness:
        model.append(
            f"- It corrects hubness at weight {config.hubness.weight:g}, and so holds a feature vector of each of "
            f"{config.hubness.images:,} training photos."
        )
    return render_card("m3p", languages, f"{TITLE}\n\n{SUMMARY}", {"Model": model, **sections})


def render_card(library: str, languages: Iterable[str], opening: str, sections: Mapping[str, Sequence[str]]) -> str:
    """With the hub's front matter."""
    header = f"---\nlibrary_name: {library}\nlanguage: {json.dumps(sorted(set(languages)))}\n---"
    body = ["\n".join([f"## {title}", "", *lines]) for title, lines in sections.items()]
    return "\n\n".join([header, opening, *body]) + "\n"


def listed_languages(card: str | None) -> list[str]:
    """Those in a card's front matter."""
    listed = re.search(r"(?m)^language: \[(.*)\]$", card or "")
    return re.findall(r"\w+", listed[1] if listed else "")


def quoted(card: str) -> list[str]:
    """A card's sections, as the lines of a block quotation."""
    body = re.sub(r"(?s)\A---\n.*?\n---\n", "", card).replace(f"{TITLE}\n\n{SUMMARY}", "").strip()
    return [f"> {line}".rstrip() for line in body.split("\n")]
