"""Trying a run's model for the report: its recall in each language, and the photos that a few queries bring."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from m3p.data.storage.dataset import Dataset
from m3p.data.storage.lines import evenly_spaced
from m3p.distributed.context import DistributedContext
from m3p.distributed.ranks import RankInfo
from m3p.evaluation.evaluate import Evaluation
from m3p.ingest.plan import photo_folder
from m3p.reports.render import thumbnail
from m3p.retrieval.results import Results
from m3p.retrieval.task import Answers
from m3p.runs.record import find_checkpoint
from m3p.utils.errors import UserError
from m3p.utils.hardware import default_device

log = logging.getLogger(__name__)

TOP, SIDE = 5, 240


class Shown(NamedTuple):
    """A photo among a query's results."""

    name: str
    photo: str | None  # its thumbnail, as a data URL
    rank: int
    right: bool


class Example(NamedTuple):
    """A caption, and the photos that it finds."""

    language: str
    query: str
    photos: list[Shown]  # the top ones, and then the right one if it is not among them


class Outcome(NamedTuple):
    """The recall and examples of one run's checkpoint."""

    step: int
    data: Path
    results: Results
    examples: list[Example]


@dataclass(frozen=True)
class Trial:
    """What the report measures each run on."""

    data: Path | None  # None is the run's own
    split: str
    max_images: int
    examples: int
    images: Path | None

    def run(self, run_dir: Path, own_data: Path) -> Outcome:
        """Evaluate the checkpoint that `m3p export` would take."""
        checkpoint, data, examples = find_checkpoint(run_dir, None), self.data or own_data, []
        if not data.is_dir():
            raise UserError(f"Its data, {data}, is not found from here. Say where it is with --data.")
        folder = self.images or photo_folder(Dataset(data).regions.folder)
        photo = cache(lambda name: thumbnail(folder, name, SIDE))

        def pick_examples(answers: Answers) -> None:
            """Take evenly spaced captions, whether or not the model got them right."""
            for row in evenly_spaced(len(answers.captions), self.examples):
                right = np.arange(len(answers.images)) == answers.image_of_caption[row]
                order = np.lexsort((right, -answers.scores[row]))  # a tie counts against the query, as in recall
                photos = [
                    Shown(answers.images[image], photo(answers.images[image]), rank, bool(right[image]))
                    for rank, image in enumerate(order, 1)
                    if rank <= TOP or right[image]
                ]
                examples.append(Example(answers.language, answers.captions[row], photos))

        # Asking for the training split is asking for trained photos. On any other, they would be a leak.
        evaluation = Evaluation(
            checkpoint.folder, data, self.split, max_images=self.max_images, allow_trained_photos=self.split == "train"
        )
        results = evaluation.run(DistributedContext(RankInfo(), default_device()), pick_examples)
        if missing := [each.name for example in examples for each in example.photos if not each.photo]:
            log.warning("Some photos were not found, such as %s. Say where they are with --images.", missing[0])
        protocol = " ".join([f"{results.protocol}.", *results.notes()]).removesuffix(".")  # the page shows this text
        return Outcome(checkpoint.step, data, results.model_copy(update={"protocol": protocol}), examples)
