"""A model's README.md, as the Hugging Face hub shows it."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from m3p.model.config import ModelConfig


def literal(text: object) -> str:
    """As Markdown that shows just this text."""
    line = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def model_card(config: ModelConfig, languages: Iterable[str], sections: Mapping[str, Sequence[str]]) -> str:
    """`sections` holds lines of Markdown by their heading."""
    fusion = "The encoder reads text and regions together."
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
    header = f"---\nlibrary_name: m3p\nlanguage: {json.dumps(sorted(set(languages)))}\n---"
    body = ["\n".join([f"## {title}", "", *lines]) for title, lines in {"Model": model, **sections}.items()]
    summary = "For image-text retrieval across languages. Load it with `m3p.Retriever.from_pretrained`."
    return "\n\n".join([header, "# An M3P model", summary, *body]) + "\n"
