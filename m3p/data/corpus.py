"""The streams that a run's objectives read, opened and checked before any model loads."""

import logging
from collections.abc import Collection, Iterable, Sequence

from m3p.config.settings import Settings
from m3p.data.builder import BatchBuilder
from m3p.data.requests import Encoding, Requester
from m3p.data.sources import Sources
from m3p.data.storage.captions import Caption
from m3p.data.storage.regions import RegionStore
from m3p.data.streams.base import Stream, StreamContext
from m3p.data.streams.mixed import MixedStream, unmixed
from m3p.data.streams.paired import PairedStream
from m3p.data.streams.registry import build_stream
from m3p.inputs.tokenizer import Tokenizer
from m3p.utils.errors import UserError
from m3p.utils.languages import language_code

log = logging.getLogger(__name__)

# Not the run's seed, so that all runs on a data set are measured on the same masks and negatives.
VALIDATION_SEED = 0


class Corpus:
    """A run's training and validation streams."""

    def __init__(self, settings: Settings, objectives: Sequence[Requester], parts: Collection[str] | None = None):
        """Given the `parts` that a run started with, it ignores any that the data set has gained since."""
        self._settings, self._objectives = settings, objectives
        self.sources = Sources(settings.data, parts)
        names = list(dict.fromkeys(objective.stream for objective in objectives))
        self.streams = {name: self._open(name, "train", settings.seed) for name in names}
        self.batch_sizes = {name: settings.batch.size_of(name) for name in names}
        self._warn_of_unused_weights()
        self._warn_of_unknown_languages()
        self._validation_streams = {}
        if settings.validation.enabled:
            self._validation_streams = {name: self._open(name, "val", VALIDATION_SEED) for name in names}
        self.regions = next((stream.regions for stream in self.streams.values() if stream.regions is not None), None)

        # For a new model. One that has been trained keeps its own.
        self.caption_language = settings.data.caption_languages[0]
        if settings.data.regional_variants:
            self.caption_language = language_code(self.caption_language)
        needed = {language for stream in self.streams.values() for language in stream.languages}
        self.languages = sorted({*needed, self.caption_language})

    def fingerprint(self) -> dict[str, str]:
        """A digest of each part in use."""
        digests = {part: digest for stream in self.streams.values() for part, digest in stream.fingerprint().items()}
        # A source that only holds photos out decides the samples too.
        for source in self.sources if self._settings.data.sources and self.paired_streams() else ():
            digests |= source.fingerprint(list(source.dataset.caption_parts().values()) * source.dataset.has_captions())
        return digests | (
            {} if self._settings.model.init else self.sources.having("vocabulary").fingerprint(["vocabulary"])
        )

    def summaries(self) -> dict[str, str]:
        """What each stream uses and leaves out."""
        alone = f", built for the source {self.sources[0].name} alone" if len(self.sources) > 1 else ""
        return {name: each.summary() + ("" if each.per_source else alone) for name, each in self.streams.items()}

    def all_languages(self) -> list[str]:
        """Of the text, the captions and the dictionaries."""
        pairs = [part.rpartition("/")[2] for part in self.fingerprint() if "dictionaries/" in part]
        captions = [language for stream in self.paired_streams() for language in stream.caption_languages]
        return sorted({*self.languages, *captions, *(code for pair in pairs for code in pair.split("-"))})

    def tokenizer(self) -> Tokenizer:
        """The data's own vocabulary, for a model from scratch."""
        return self.sources.having("vocabulary").dataset.tokenizer()

    def paired_streams(self) -> list[PairedStream]:
        """One for each source of captions."""
        return [each for stream in self.streams.values() for each in unmixed(stream) if isinstance(each, PairedStream)]

    def training_captions(self) -> list[tuple[RegionStore, Iterable[Caption]]]:
        """The captions whose photos are trained on. A user's stream of images is taken to read the whole split."""
        found: list[tuple[RegionStore, Iterable[Caption]]] = [
            (stream.source.dataset.regions, captions)
            for stream in self.paired_streams()
            for captions in stream.tables.values()
        ]
        if any(each.regions and not isinstance(unmixed(each)[0], PairedStream) for each in self.streams.values()):
            dataset = self.sources[0].dataset
            found += [
                (dataset.regions, table) for (_, split, _), table in dataset.caption_tables.items() if split == "train"
            ]
        return found

    def training(self, encoding: Encoding) -> BatchBuilder:
        settings = self._settings
        return BatchBuilder(self.streams, self._objectives, self.regions, encoding, settings.data, settings.seed)

    def validation(self, encoding: Encoding) -> BatchBuilder | None:
        if not (streams := self._validation_streams):
            return None
        data = self._settings.data
        return BatchBuilder(streams, self._objectives, self.regions, encoding, data, VALIDATION_SEED, training=False)

    def _warn_of_unused_weights(self) -> None:
        mixed = [stream for stream in self.streams.values() if isinstance(stream, MixedStream)]
        used = {name for stream in mixed for name in stream.by_source}
        if mixed and (idle := [each.name for each in self.sources if each.weight and each.name not in used]):
            log.warning("The source %s has a weight, but nothing to train on with these settings.", ", ".join(idle))

    def _warn_of_unknown_languages(self) -> None:
        if not (weights := self._settings.data.language_weights):
            return
        known = set[str]()
        for dataset in (source.dataset for source in self.sources):
            known.update(dataset.text_languages(), dataset.language_pairs())
            known.update(language for _, _, language in (dataset.caption_tables if dataset.has_captions() else ()))
        if unknown := sorted(weights.keys() - known):
            log.warning("data.language_weights has %s, but the data has only %s.", unknown[0], ", ".join(sorted(known)))

    def _open(self, name: str, split: str, seed: int) -> Stream:
        try:
            stream = build_stream(
                name, self._settings, StreamContext(self.sources, self.sources[0], self._settings.data, split, seed)
            )
            if not len(stream):
                raise UserError(f"The stream {name} has no {split} samples.")
        except UserError as error:
            if split == "val":
                raise UserError(f"{error} To train without validation, set validation.enabled=false.") from None
            if len({objective.stream for objective in self._objectives}) == 1:
                raise
            off = " ".join(f"objectives.{each.name}.enabled=false" for each in self._objectives if each.stream == name)
            raise UserError(f"{error} To train without {name}, set {off}.") from None
        return stream
