"""The base class of the streams of plain and of parallel text."""

from collections.abc import Mapping

from m3p.data.mixture import Mixture, language_shares
from m3p.data.order import Order
from m3p.data.storage.lines import LineStore
from m3p.data.streams.base import NothingToReadError, Stream, StreamContext


class LineStream(Stream):
    """Lines of several corpora, each drawn in proportion to its share of them to the power `language_smoothing`."""

    per_source = True

    def __init__(self, context: StreamContext, kind: str, corpora: Mapping[str, LineStore]) -> None:
        """`corpora` are the data set's parts under `kind`, by name."""
        data, self._source, self._parts = context.data, context.source, [f"{kind}/{name}" for name in corpora]
        self._corpora = [
            (name, lines, Order(lines.lines.shard_lengths(), data.shuffle_window, context.seed, f"{kind}/{name}"))
            for name, lines in corpora.items()
            if len(lines)
        ]
        if not self._corpora:
            raise NothingToReadError(
                f"{context.dataset.root} has no {context.split} lines in {', '.join(self._parts)}."
            )
        self._sizes = {name: len(lines) for name, lines, _ in self._corpora}
        self._mixture = Mixture(language_shares(self._sizes, data), context.seed)

    def __len__(self) -> int:
        return sum(self._sizes.values())

    def line_at(self, position: int) -> tuple[str, int, str]:
        """Its corpus, its number there and its text."""
        corpus, place = self._mixture[position]
        name, lines, order = self._corpora[corpus]
        return name, (number := order[place]), lines[number]

    def fingerprint(self) -> dict[str, str]:
        return self._source.fingerprint(self._parts)
