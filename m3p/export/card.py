"""The card of a model in another library's format. It says what that format leaves out."""

from collections.abc import Collection, Sequence

from m3p.model.card import listed_languages, literal, quoted, render_card
from m3p.model.network import EMBEDDING_HEAD, M3P, MATCH_HEAD, WORD_HEAD

TITLE = "# The text encoder of an M3P model"
HEAD_TITLES = {WORD_HEAD: "The MLM head", MATCH_HEAD: "The matching head", EMBEDDING_HEAD: "The captions' projection"}


def foreign_card(
    library: str, usage: str, model: M3P, kept_heads: Collection[str], notes: Sequence[str], own_card: str | None
) -> str:
    """`own_card` is the whole model's, which is quoted."""
    config = model.config
    left_out = [HEAD_TITLES.get(name, f"The head {literal(name)}") for name in sorted(model.head_names - {*kept_heads})]
    if config.extractor:
        left_out.insert(0, "All that reads or embeds images")
    if config.hubness:
        left_out.append("The hubness correction, so an image will rank captions by their plain cosines")
    if len(config.languages) > 1 and not config.regions_first:
        left_out.append(
            f"The language embeddings, but for {literal(config.caption_language)}'s. m3p gives that one to captions in "
            "every language, and it is built in here"
        )
    if WORD_HEAD not in model.head_names:
        notes = [*notes, "It has no MLM head, as its last run trained none."]
    sections = {
        "Using it": [f"- {note}" for note in notes],
        "Left out": [f"- {part}." for part in left_out] or ["Nothing."],
        "The whole model": quoted(own_card) if own_card else [],
    }
    languages = listed_languages(own_card) or config.languages
    return render_card(library, languages, f"{TITLE}\n\n{usage}", {key: each for key, each in sections.items() if each})
