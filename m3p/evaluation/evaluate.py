"""Evaluating a model of m3p's, or a CLIP or SigLIP style baseline, on a prepared data set."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from m3p.data.storage.dataset import Dataset
from m3p.distributed.context import DistributedContext
from m3p.evaluation.dual_encoder import DualEncoder
from m3p.evaluation.photos import SourcePhotos
from m3p.model.folder import load_model
from m3p.retrieval.kernel_caches import small_kernel_caches
from m3p.retrieval.ranking import Ranking
from m3p.retrieval.results import ModelFacts, Overlap, Results
from m3p.retrieval.scoring import Scorer
from m3p.retrieval.task import Fold, RetrievalTask, Scored, Watcher
from m3p.retrieval.training_photos import TrainingPhotos
from m3p.runs.naming import ModelName, NamedModel, find_model, is_from_transformers, refuse_step
from m3p.utils.errors import UserError


@dataclass(frozen=True)
class Evaluation:
    """`m3p evaluate`: a model's recall on one split of a data set."""

    model: ModelName
    data: Path
    split: str = "test"
    languages: Sequence[str] | None = None
    max_images: int | None = None
    fold_size: int | None = None
    ranking: Ranking = field(default_factory=Ranking)
    allow_trained_photos: bool = False
    step: int | None = None  # of a run
    images: Path | None = None  # the photos, for a baseline

    @small_kernel_caches()
    def run(self, distributed: DistributedContext, watch: Watcher | None = None) -> Results:
        """Check that the model suits the data, and measure. All ranks must call it."""
        with distributed.together():
            dataset = Dataset(self.data)
            task = RetrievalTask(dataset, self.split, self.languages, self.max_images, self.fold_size)
            measure = self._measure_baseline if is_from_transformers(self.model) else self._measure
        # As asked for, not as chosen: each seed of an experiment has its own weight, and perhaps one of 0.
        options = {key: value for key, value in vars(self.ranking).items() if value != getattr(Ranking(), key)}
        results = measure(dataset, task, distributed, watch)
        return results.model_copy(update={"data": str(self.data), "options": options | (results.options or {})})

    def _measure(
        self, dataset: Dataset, task: RetrievalTask, distributed: DistributedContext, watch: Watcher | None
    ) -> Results:
        # The main rank chooses a run's checkpoint, since the run may save another at any moment.
        found = distributed.on_main(lambda: find_model(self.model, self.step))
        with distributed.together():
            if not found.folder.exists():  # the hub's cache may be each node's own
                found = find_model(self.model)
            model, tokenizer = load_model(found.folder)
            ranking = self.ranking.for_model(model)
            extractor = dataset.regions.manifest.extractor
            model.config.check_regions(extractor, str(self.model), str(self.data))
            overlap = self._check_overlap(found, dataset, task)
            origin = found.origin()
        facts = ModelFacts(name=str(self.model), **origin.model_dump(exclude={"format", "version"}) if origin else {})
        results = task.measure(Scorer(model.eval().to(distributed.device), tokenizer, distributed), ranking, watch)
        options = {"views": extractor.views} if extractor.views > 1 else {}  # so that a table keeps them apart
        return results.model_copy(update={"model": facts, "training_overlap": overlap, "options": options})

    def _measure_baseline(
        self, dataset: Dataset, task: RetrievalTask, distributed: DistributedContext, watch: Watcher | None
    ) -> Results:
        with distributed.together():
            if self.ranking.scoring not in (None, "embeddings") or self.ranking.match_weight:
                raise UserError(f"{self.model} has no matching head, so it is scored by its embeddings alone.")
            refuse_step(self.model, self.step)
            source = SourcePhotos(dataset.regions, task.images, self.images)
            model = DualEncoder(str(Path(self.model).expanduser()), distributed)
        photos, counted = model.embed_photos(source.batches(model.prepare, distributed)), set[int]()

        def score(language: str, fold: Fold) -> Scored:
            new_images = len(fold.keys() - counted)
            counted.update(fold)
            return model.score(language, fold, photos, new_images)

        results = task.measure_by(score, Ranking("embeddings"), watch)
        overlap = Overlap(images=0, checked="unknown", note="As for any baseline, what it trained on is not checked.")
        return results.model_copy(update={"model": ModelFacts(name=str(self.model)), "training_overlap": overlap})

    def _check_overlap(self, model: NamedModel, dataset: Dataset, task: RetrievalTask) -> Overlap:
        overlap, seen = TrainingPhotos.of_model(model.folder).overlap(dataset.regions, task.images)
        if seen and not self.allow_trained_photos:
            raise UserError(
                f"{self.model}, or a model that it started from, trained on {len(seen):,} of these "
                f"{len(task.images):,} {self.split} photos, such as {dataset.regions.name(seen[0])}, so its recall "
                "would be too high. m3p evaluate --allow-trained-photos scores them anyway."
            )
        return overlap
