"""Everything that a job trains with, built and checked in an order that puts the quick refusals first."""

import logging
import os
from dataclasses import dataclass
from typing import Self

import torch

from m3p.config.settings import Precision, Settings
from m3p.data.builder import BatchBuilder
from m3p.data.corpus import Corpus
from m3p.distributed.context import DistributedContext
from m3p.inputs.tokenizer import Tokenizer
from m3p.model.compiling import explaining_the_compiler
from m3p.model.network import M3P
from m3p.objectives.base import Objective
from m3p.objectives.registry import build_objectives
from m3p.retrieval.ranking import NEEDS, Ranking
from m3p.runs.checkpoints import Checkpoint
from m3p.runs.naming import NamedModel
from m3p.training.batch_size import ON_A_CPU, largest_micro_batch
from m3p.training.initial import encoding_of, freeze_untrained, initial_model, resumed_model
from m3p.training.recall_sets import RecallSet, open_recall_sets
from m3p.training.run import Run
from m3p.utils.hardware import device_name, has_bf16, tune_cpu

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Experiment:
    """A run's settings, objectives and data. It is quick to open, as it loads no model."""

    settings: Settings
    objectives: list[Objective]
    corpus: Corpus
    recall_sets: list[RecallSet]

    @classmethod
    def open(cls, settings: Settings, parts: list[str] | None = None) -> Self:
        objectives = build_objectives(settings)
        corpus = Corpus(settings, objectives, parts)
        return cls(settings, objectives, corpus, open_recall_sets(settings, corpus.sources))

    def fingerprint(self) -> dict[str, str]:
        """A digest of each piece of data that decides the run."""
        return self.corpus.fingerprint() | {
            f"recall/{each.name}": each.digest for each in self.recall_sets if each.digest
        }


@dataclass(frozen=True)
class Setup:
    """An experiment with its model, made ready for this rank's device."""

    experiment: Experiment
    model: M3P
    tokenizer: Tokenizer
    new_weights: list[str] | None  # those that `model.init` lacked, if the run has recorded them
    init: NamedModel | None  # the m3p model that a new run starts from
    training: BatchBuilder
    validation: BatchBuilder | None
    precision: Precision
    per_device: int
    distributed: DistributedContext

    @classmethod
    def load(
        cls, experiment: Experiment, run: Run, checkpoint: Checkpoint | None, distributed: DistributedContext
    ) -> Self:
        """All ranks must call it."""
        settings, objectives, corpus = experiment.settings, experiment.objectives, experiment.corpus
        device = distributed.device
        for name, summary in corpus.summaries().items():
            log.info("Stream %s: %s.", name, summary)
        _configure_torch(settings, device)
        with distributed.together():
            if checkpoint:
                model, tokenizer = resumed_model(checkpoint.folder, objectives)
                new_weights, init = run.new_weights(), None
            else:
                model, tokenizer, new_weights, init = initial_model(settings, corpus, objectives)
            for each in experiment.recall_sets:
                Ranking(settings.validation.recall.scoring).for_model(model)
                model.config.check_regions(each.dataset.regions.manifest.extractor, "The model", str(each.dataset.root))
        chooses = any(each.selects_best for each in experiment.recall_sets)
        if not (chooses or model.config.match_weight) and NEEDS["rerank"] <= model.head_names:
            log.info("This model will not rerank by default: validation.recall.enabled=true would choose its weight.")
        freeze_untrained(model, settings, objectives, has_images=corpus.regions is not None)
        model.encoder.recompute_activations = settings.trainer.activation_checkpointing
        _compile(model, settings, device)

        precision: Precision = "bf16" if has_bf16(device) else "fp32"
        if settings.trainer.precision != "auto":
            precision = settings.trainer.precision
        encoding = encoding_of(model.config, tokenizer)
        training, per_device = corpus.training(encoding), settings.batch.per_device
        if per_device == "auto":
            per_device = run.recorded_per_device(device_name(device)) or 0
        if not per_device and measures_memory(device):
            with distributed.together(), explaining_the_compiler():
                sizes, dtype = corpus.batch_sizes, DTYPES[precision]
                per_device = largest_micro_batch(model, objectives, training, sizes, settings, dtype, distributed)
        per_device = min(distributed.gather(per_device or ON_A_CPU))
        return cls(
            experiment,
            model,
            tokenizer,
            new_weights,
            init,
            training,
            corpus.validation(encoding),
            precision,
            per_device,
            distributed,
        )


def measures_memory(device: torch.device) -> bool:
    """A CPU that runs out of memory gets its process killed, so only a GPU can try batch sizes."""
    return device.type == "cuda"


def _configure_torch(settings: Settings, device: torch.device) -> None:
    if device.type == "cpu":
        tune_cpu()
    if settings.trainer.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if settings.trainer.deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(settings.trainer.deterministic)


def _compile(model: M3P, settings: Settings, device: torch.device) -> None:
    if not settings.trainer.compile:
        return
    if settings.strategy == "zero3":
        log.info("Not compiling: under zero3, compiled code would hold on to every layer's gathered weights.")
    elif settings.trainer.deterministic and device.type == "cuda":
        log.info("Not compiling: a GPU's kernels are tuned anew at each start, so a resume would round differently.")
    else:
        model.compile_kernels()
