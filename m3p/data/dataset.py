"""A prepared data set. Each `m3p prepare` adds one part, a folder with its own manifest.

DATA/captions/             DATA/text/de/            DATA/vocabulary/
DATA/regions -> REGIONS    DATA/dictionaries/en-de/
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from m3p.data.lines import Lines, LineStore, evenly_spaced
from m3p.data.regions import MANIFEST, RegionStore
from m3p.data.switching import dictionary_key
from m3p.errors import UserError
from m3p.records import Record, Stored
from m3p.tokenizer import Tokenizer


class CaptionTable(Record):
    """Lines of `image number<TAB>caption`, with an image's captions together."""

    lines: Lines
    per_region_shard: list[int]


class CaptionsManifest(Stored):
    format: str = "m3p-captions"
    version: int = 1
    regions: str
    splits: dict[str, dict[str, CaptionTable]]
    missing_images: int  # whose captions were left out, as they had no regions


class TextManifest(Stored):
    format: str = "m3p-text"
    version: int = 1
    splits: dict[str, Lines]
    capitalised: Lines  # words, as the text usually spells them


class DictionaryManifest(Stored):
    """Lines of `word<TAB>translation`."""

    format: str = "m3p-dictionary"
    version: int = 1
    entries: Lines


class VocabularyManifest(Stored):
    format: str = "m3p-vocabulary"
    version: int = 1
    size: int
    sha256: str


MANIFESTS: dict[str, type[Stored]] = {
    "captions": CaptionsManifest,
    "text": TextManifest,
    "dictionaries": DictionaryManifest,
    "vocabulary": VocabularyManifest,
}


class Caption(NamedTuple):
    image: int
    text: str


class Captions:
    def __init__(self, folder: Path, table: CaptionTable) -> None:
        self._lines = LineStore(folder, table.lines)
        self.per_region_shard = table.per_region_shard

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, number: int) -> Caption:
        return self._parse(self._lines[number])

    def __iter__(self) -> Iterator[Caption]:
        return map(self._parse, self._lines)

    @staticmethod
    def _parse(line: str) -> Caption:
        image, text = line.split("\t")
        return Caption(int(image), text)


def sample_text(lines: Captions | LineStore, most: int) -> list[str]:
    """Evenly spaced."""
    found = (lines[number] for number in evenly_spaced(len(lines), most))
    return [line if isinstance(line, str) else line.text for line in found]


class Dataset:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise UserError(f"There is no data set at {root}. Make one with m3p prepare.")
        if (root / "model.safetensors").exists():
            raise UserError(f"{root} is a model, not a data set.")
        self.root = root

    @cached_property
    def _captions(self) -> CaptionsManifest:
        if not self.has_captions():
            raise UserError(f"{self.root} has no captions. Add them with m3p prepare multi30k or m3p prepare captions.")
        return CaptionsManifest.read(self.root / "captions" / MANIFEST)

    @cached_property
    def regions(self) -> RegionStore:
        expected, link = self._captions.regions, self.root / "regions"
        if not link.exists():
            raise UserError(f"{link} leads nowhere. If the regions have moved, run: ln -sfn REGIONS {link}")
        regions = RegionStore(link)
        if regions.manifest.digest() != expected:
            raise UserError(f"{link} is not the set of regions that the captions were prepared with.")
        return regions

    def has_captions(self) -> bool:
        return (self.root / "captions").exists()

    def missing_images(self) -> int:
        return self._captions.missing_images

    def caption_splits(self) -> list[str]:
        return list(self._captions.splits)

    def caption_languages(self, split: str) -> list[str]:
        if split not in self._captions.splits:
            raise UserError(f"{self.root} has no {split} captions. Its splits: {', '.join(self._captions.splits)}.")
        return list(self._captions.splits[split])

    def captions(self, split: str, language: str) -> Captions:
        if language not in (languages := self.caption_languages(split)):
            raise UserError(f"{self.root} has no {split} captions in {language}, only in {', '.join(languages)}.")
        return Captions(self.root / "captions", self._captions.splits[split][language])

    def text_languages(self) -> list[str]:
        return [folder.name for folder in self.part_folders("text")]

    def text(self, split: str, language: str) -> LineStore:
        folder = self.root / "text" / language
        if not folder.exists():
            raise UserError(f"{self.root} has no text in {language}. Add it with m3p prepare text.")
        return LineStore(folder, TextManifest.read(folder / MANIFEST).splits[split])

    def dictionary_targets(self, source: str) -> list[str]:
        """The languages that a dictionary joins to `source`, in either direction."""
        joined = [folder.name.split("-") for folder in self.part_folders("dictionaries")]
        return sorted({language for both in joined if source in both for language in both} - {source})

    def dictionary_part(self, source: str, target: str) -> str:
        """MUSE's dictionaries mostly start from English, so one into the source language will do, read backwards."""
        for part in (f"dictionaries/{source}-{target}", f"dictionaries/{target}-{source}"):
            if (self.root / part).exists():
                return part
        raise UserError(f"{self.root} has no {source}-{target} dictionary. Add it with m3p prepare dictionaries.")

    def dictionary(self, source: str, target: str, restore_case: bool = False) -> dict[str, list[str]]:
        """With `restore_case`, a lower-case translation is spelt as the data set's text in that language has it."""
        spellings = self._spellings(target) if restore_case else {}
        folder = self.root / self.dictionary_part(source, target)
        direction = 1 if folder.name == f"{source}-{target}" else -1
        translations = defaultdict(list)
        for line in LineStore(folder, DictionaryManifest.read(folder / MANIFEST).entries):
            word, translation = line.split("\t")[::direction]
            translations[dictionary_key(word)].append(spellings.get(translation, translation))
        return dict(translations)

    def _spellings(self, language: str) -> dict[str, str]:
        folder = self.root / "text" / language
        return {word.lower(): word for word in LineStore(folder, TextManifest.read(folder / MANIFEST).capitalised)}

    def tokenizer(self) -> Tokenizer:
        if not (self.root / "vocabulary").exists():
            raise UserError(f"{self.root} has no vocabulary. Train one with m3p prepare vocabulary, or set model.init.")
        VocabularyManifest.read(self.root / "vocabulary" / MANIFEST)
        return Tokenizer.load(self.root / "vocabulary")

    def fingerprint(self, part: str) -> str:
        """Of a part such as `text/de`. Manifests hold checksums and no paths, so it follows the content alone."""
        return MANIFESTS[part.partition("/")[0]].read(self.root / part / MANIFEST).digest()

    def part_folders(self, kind: str) -> list[Path]:
        return sorted(path for path in (self.root / kind).glob("[!.]*") if path.is_dir())
