"""The paper's monolingual multimodal stream: captions with their images."""

from collections import Counter
from collections.abc import Iterator

from m3p.config.settings import Data
from m3p.data.mixture import Mixture, language_shares
from m3p.data.order import Order
from m3p.data.samples import Pair, Regions
from m3p.data.sources import Images
from m3p.data.storage.captions import CaptionsWithout
from m3p.data.storage.dataset import FIRST_CAPTIONS
from m3p.data.storage.lines import evenly_spaced
from m3p.data.streams.base import NothingToReadError, Stream, StreamContext, left_out

SAMPLED_IMAGES = 256


class PairedStream(Stream):
    """The captions in `data.caption_languages`, with small languages drawn more often than their share.

    Training leaves out any photo that a source or a part of one holds out.
    """

    per_source = True
    regions: Images

    def __init__(self, context: StreamContext) -> None:
        self.source, dataset, data = context.source, context.dataset, context.data
        if not dataset.has_captions():
            raise NothingToReadError(f"{dataset.root} has no captions. Add them with m3p prepare captions.")
        parts = data.caption_parts or list(dataset.caption_parts())
        if not context.source.name and (unknown := sorted(set(parts) - dataset.caption_parts().keys())):
            raise NothingToReadError(
                f"{dataset.root} has no captions named {unknown[0]}, only {', '.join(dataset.caption_parts())}."
            )
        tables = {
            (language, part): captions
            for (part, split, language), captions in dataset.caption_tables.items()
            if split == context.split and part in parts
        }
        self._available = sorted({language for language, _ in tables})
        self.caption_languages, self.missing_languages = context.resolve_languages(
            data.caption_languages, self._available, f"{context.split} captions"
        )
        self._first_language = next(
            filter(None, (context.stored_codes(each, self._available) for each in data.caption_languages))
        )

        self.regions, self._first_image = context.sources.regions, context.sources.first_image(context.source)
        held_out = context.sources.held_out(context.source) if context.split == "train" else []
        self.tables = {
            key: CaptionsWithout(tables[key], held_out, dataset.regions.shard_of)
            for key in sorted(tables)
            if key[0] in self.caption_languages
        }
        # Shuffled by region shard: images are the heavy part, so theirs are the files to keep few of open.
        self._readers = [
            (
                language,
                captions,
                Order(captions.per_region_shard, data.shuffle_window, context.seed, _order_name(language, part)),
            )
            for (language, part), captions in self.tables.items()
            if len(captions)
        ]
        if not self._readers:
            raise NothingToReadError(f"All the training photos of {dataset.root} are in a val or test split.")
        self._mixture = Mixture(self._shares(data), context.seed)

    def _shares(self, data: Data) -> list[float]:
        """Smoothed among the languages, and by size among a language's parts."""
        sizes: Counter[str] = Counter()
        for language, captions, _ in self._readers:
            sizes[language] += len(captions)
        shares = dict(zip(sizes, language_shares(sizes, data), strict=True))
        return [shares[language] * (len(captions) / sizes[language]) for language, captions, _ in self._readers]

    def __len__(self) -> int:
        return sum(map(len, self.tables.values()))

    def __getitem__(self, position: int) -> Pair:
        reader, place = self._mixture[position]
        language, captions, order = self._readers[reader]
        image, caption = captions[number := order[place]]
        return Pair(language, number, self._first_image + image, caption, caption)

    def fingerprint(self) -> dict[str, str]:
        paths = self.source.dataset.caption_parts()
        # A part that is not trained on still counts if it holds photos out.
        holding = {part for part, split, _ in self.source.dataset.caption_tables if split != "train"}
        return self.source.fingerprint(
            [paths[part] for part in paths if part in holding | {part for _, part in self.tables}]
        )

    def summary(self) -> str:
        used, present = {part for _, part in self.tables}, self.source.dataset.caption_parts()
        text = f"{len(self):,} captions in {', '.join(self.caption_languages)}"
        text += left_out(self._available, self.caption_languages)
        if len(present) > 1:
            text += f" from {', '.join(sorted(used))}{left_out(present, used)}"
        if photos := {image for captions in self.tables.values() for image in captions.images_left_out}:
            captions = sum(each.left_out for each in self.tables.values())
            text += f", after leaving out {captions:,} of {len(photos):,} photos that are in a val or test split"
        return text

    def describe(self, sample: Pair) -> str:
        return f"{sample.language} caption of {self.regions.name(sample.image)}: {sample.text[:80]!r}"

    def sample_images(self, most: int = SAMPLED_IMAGES) -> Iterator[Regions]:
        """Those of `most` evenly spaced captions. By default, enough for a new model to standardise its input."""
        preferred = [each for language, each, _ in self._readers if language in self._first_language]
        captions = max(preferred or self.tables.values(), key=len)
        images = {captions[number].image for number in evenly_spaced(len(captions), most)}
        return (self.regions[self._first_image + image] for image in sorted(images))


def _order_name(language: str, part: str) -> str:
    return f"pairs/{language}" if part == FIRST_CAPTIONS else f"pairs/{language}/{part}"
