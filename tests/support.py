"""What many tests do: build settings, run the program, read what a run left."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from m3p.config.compose import load_settings
from m3p.data.requests import Encoding
from m3p.data.storage.dataset import Dataset
from m3p.distributed.context import DistributedContext
from m3p.distributed.preemption import StopRequest
from m3p.distributed.ranks import RankInfo
from m3p.runs.checkpoints import Checkpoints
from m3p.training.initial import encoding_of, initial_model
from m3p.training.job import run_job
from m3p.training.setup import Experiment

REPOSITORY = Path(__file__).parent.parent
M3P = str(Path(sys.executable).with_name("m3p"))
ALONE = DistributedContext(RankInfo(), torch.device("cpu"))
SCENES = {"train": 96, "val": 12, "test": 19}
STEPS_PER_EPOCH = 8
# The clip is low enough to act, and the rate high enough for a wrong gradient to show within a few steps.
SMALL = {
    "experiment": "demo",
    "model.width": 24,
    "model.heads": 2,
    "batch.pairs": 12,
    "batch.texts": 6,
    "data.hard_negatives.after_steps": 2,
    "optim.warmup_steps": 3,
    "optim.clip": 4,
    "trainer.devices": 1,
    "trainer.max_steps": 10,
    "trainer.log_every_n_steps": 1,
    "validation.every_steps": 4,
    "checkpoint.every_steps": 5,
}
PARALLEL = {"objectives.tlm.enabled": True, "objectives.translation_contrastive.enabled": True, "batch.parallel": 7}
TIMINGS = ("samples_per_second", "utilisation", "data_wait", "peak_memory_gb")


def overrides(data, run, changes=None):
    return [f"{key}={value}" for key, value in (SMALL | {"data.root": data, "run_dir": run} | (changes or {})).items()]


def settings_for(data, changes=None):
    return load_settings("pretrain", overrides(data, "unused", changes))


def experiment_for(data, changes=None, verb="pretrain"):
    return Experiment.open(load_settings(verb, overrides(data, "unused", changes)))


def builder_for(data, changes=None):
    corpus = experiment_for(data, changes).corpus
    return corpus.training(Encoding(corpus.tokenizer(), corpus.languages, corpus.caption_language))


def start_model(data, changes=None, verb="pretrain"):
    """The model that a new run starts with, and its batch builder."""
    experiment = experiment_for(data, changes, verb)
    model, tokenizer, *_ = initial_model(experiment.settings, experiment.corpus, experiment.objectives)
    return model, experiment.corpus.training(encoding_of(model.config, tokenizer))


def batch_of(builder, pairs=range(0), texts=range(0), parallel=range(0)):
    return builder({"pairs": pairs, "texts": texts, "parallel": parallel})


def mixing(sources, weights=None):
    """The changes that put these data sets, by name, in the place of data.root."""
    changes = {f"+data.sources.{name}.root": root for name, root in sources.items()}
    return {"data.root": "null"} | changes | {f"+data.sources.{name}.weight": w for name, w in (weights or {}).items()}


def tuning(model):
    """The changes that fine-tuning needs."""
    return {"init": model, "model.width": "null", "model.heads": "null"}


def starting(name):
    """The changes that start from a checkpoint with all its layers."""
    return tuning(name) | {"model.layers": "null", "data.max_text_tokens": 64}


def train(data, run, changes=None, stop=None, verb="pretrain"):
    """In this process."""
    return run_job(load_settings(verb, overrides(data, run, changes)), RankInfo(), stop or StopRequest())


def start(*arguments, env=None, program=(M3P,), **options):
    """In a process group of its own, so that a test can kill all of it and nothing else."""
    return subprocess.Popen(
        [*program, *map(str, arguments)],
        env={key: value for key, value in os.environ.items() if not key.startswith("SLURM_")} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def finish(process, status=0, timeout=600):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output


def m3p(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def metrics(run):
    """Without the timings, which are all that may differ between two runs."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines]


def saved_steps(run):
    return [checkpoint.step for checkpoint in Checkpoints(run).all()]


def tensors(run):
    """The weights and optimiser moments of the newest checkpoint."""
    folder = Checkpoints(run).all()[-1].folder
    return load_file(folder / "model.safetensors") | load_file(folder / "optimizer.safetensors")


def assert_identical(run, reference):
    assert metrics(run) == metrics(reference)
    torch.testing.assert_close(tensors(run), tensors(reference), rtol=0, atol=0)


def assert_close(run, reference):
    """Adam hides a wrongly scaled gradient from the loss, so the gradient's norm is compared as well."""
    for line, expected in zip(metrics(run), metrics(reference), strict=True):
        assert line.pop("gradient_norm") == pytest.approx(expected.pop("gradient_norm"), rel=1e-4)
        # Recall is scored in bf16, where weights that differ by 1e-6 can swap two photos for one of the 12 queries.
        for name in [name for name in line if "mean_recall" in name]:
            assert line.pop(name) == pytest.approx(expected.pop(name), abs=100 / 12 / 6 + 1e-5)
        assert line == pytest.approx(expected, abs=1e-5, rel=0)
    torch.testing.assert_close(tensors(run), tensors(reference), rtol=0, atol=1e-4)


def save_tiny(data, folder, kind, **options):
    """A random checkpoint of a transformers class, with the data set's vocabulary."""
    tokenizer = Dataset(data).tokenizer()
    shape = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
    options = shape | {"vocab_size": tokenizer.size} | options
    if kind in (transformers.SiglipModel, transformers.CLIPModel):
        options = {"text_config": options, "vision_config": shape | {"image_size": 32, "patch_size": 16}}
    model = kind(kind.config_class(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.4)
    model.save_pretrained(folder)
    tokenizer.save(folder)
    return folder


def save_family(data, folder, family, **options):
    """A random SigLIP, or a ModernBERT whose window is shorter than a caption."""
    if family == "siglip":
        return save_tiny(data, folder, transformers.SiglipModel, **options)
    special = dict.fromkeys([f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")], 1)
    return save_tiny(data, folder, transformers.ModernBertForMaskedLM, local_attention=8, **special, **options)


def save_dual_encoder(data, folder, kind):
    """A random CLIP or SigLIP, with its image processor."""
    if kind is transformers.SiglipModel:
        transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
        return save_tiny(data, folder, kind)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    return save_tiny(data, folder, kind, eos_token_id=Dataset(data).tokenizer().end)


def compile_latex(table, folder):
    """In a document with no packages. Returns the PDF."""
    (folder / "paper.tex").write_text(f"\\documentclass{{article}}\\begin{{document}}\\tiny\n{table}\\end{{document}}")
    finish(start("-halt-on-error", "-no-shell-escape", "paper.tex", program=["pdflatex"], cwd=folder))
    return folder / "paper.pdf"


def captions_of(root, split, language):
    dataset = Dataset(root)
    return [(dataset.regions.name(image), text) for image, text in dataset.captions(split, language)]


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)


def contents(folder):
    """Of the visible files."""
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}
