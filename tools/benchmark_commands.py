"""Seconds and peak memory of every command and Python call, as a user runs it, on a small and a large input.

    python tools/benchmark_commands.py --json FILE

The input is generated. Small is 100 scenes and the demo's model. Large is 10,000 scenes and multilingual MiniLM. It
downloads that, SigLIP 2, ResNet-50 and XLM-R's tokenizer, and takes 10 GB of TMPDIR.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.speed.figures import publish

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Size(NamedTuple):
    photos: int
    model: str  # settings of pretraining
    authors_shape: tuple[int, int]  # layers and width
    results: int  # for the table
    some_photos: int  # for what runs a large vision model


SIZES = {
    "small": Size(100, "", (2, 64), 3, 5),
    "large": Size(10_000, f"init={MINILM} model.layers=null model.width=null model.heads=null", (12, 768), 100, 100),
}


def commands(size: Size) -> dict[str, str]:
    """In an order in which each has its input."""
    training = "experiment=demo data.root=data trainer.max_steps=5 optim.warmup_steps=2 trainer.precision=auto"
    pretrain = f"pretrain {training} {size.model}"
    words = "--linguistic skipgram.txt --pairs pairs.txt"
    return {
        "--help": "--help",
        "doctor": "doctor",
        "extract": "extract images --detector shapes --out regions",
        "prepare regions": "prepare regions dump.tsv --out dumped",
        "prepare captions": "prepare captions sources/captions.jsonl --regions regions --out data",
        "prepare multi30k": "prepare multi30k multi30k --languages en --regions regions --out multi30k-data",
        "prepare coco": "prepare coco --karpathy karpathy.json --regions regions --out coco-data",
        "prepare flickr30k": "prepare flickr30k karpathy.json --regions regions --out flickr-data",
        "prepare iglue": "prepare iglue ja.jsonl --regions regions --out iglue-data",
        "prepare text": "prepare text text.fr --language fr --out data",
        "prepare parallel": "prepare parallel text.fr text.it --languages fr it --out data",
        "prepare dictionaries": "prepare dictionaries sources/dictionaries en-it.txt --out data",
        "prepare vocabulary": "prepare vocabulary --size 200 --out data",
        "inspect": "inspect data",
        "pretrain --show": f"{pretrain} run_dir=pretrain --show",
        "pretrain --dry-run": f"{pretrain} run_dir=pretrain --dry-run",
        "pretrain": f"{pretrain} run_dir=pretrain",
        "pretrain, once it has finished": f"{pretrain} run_dir=pretrain",
        "pretrain --multirun --show": f"{pretrain} --multirun seed=range({size.results}) run_dir=sweep --show",
        "pretrain --multirun, with that run alone": f"{pretrain} --multirun run_dir=sweep",
        "finetune": f"finetune {training} init=pretrain validation.recall.max_images=100 run_dir=finetune",
        "export": "export finetune --out model",
        "export --format transformers": "export pretrain --format transformers --out encoder",
        "export --format sentence-transformers": "export model --format sentence-transformers --out embedder",
        "import": "import authors.pth --out imported",
        "evaluate": "evaluate model data --scoring embeddings --json results.json",
        "evaluate, SigLIP 2": f"evaluate google/siglip2-base-patch16-224 data --max-images {size.some_photos}",
        "table": "table results --compare 1 2",
        "report": "report pretrain finetune",
        "index": "index model images --out index",
        "index, with nothing new": "index model images --out index",
        "search": "search index red circle",
        "baseline skipgram": "baseline skipgram corpus.txt --epochs 1 --out skipgram.txt",
        "baseline embed": "baseline embed model --pairs pairs.txt --out embedded.txt",
        "baseline visual": "baseline visual images --captions data --pairs pairs.txt --out visual --clusters 5 "
        f"--max-images {size.some_photos // 2}",
        "baseline table": f"baseline table {words} --visual visual",
        "baseline score": f"baseline score {words} --visual visual/cnn-mean.txt",
    }


def time_command(command: str) -> dict[str, float]:
    started = time.perf_counter()
    with Path("log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-P", "-m", "m3p", *command.split()], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"m3p {command} failed:\n{Path('log').read_text()[-2000:]}")
    return {"seconds": time.perf_counter() - started, "peak_gigabytes": usage.ru_maxrss / 1e6}


def write_inputs(size: Size) -> None:
    from tools.speed import command_inputs

    command_inputs.write_inputs(Path(), size.photos)
    command_inputs.write_authors_checkpoint(Path("authors.pth"), *size.authors_shape)


def copy_results(count: int) -> None:
    """As if of two experiments with many seeds."""
    from m3p.retrieval.results import ModelFacts, Results

    results = Results.read(Path("results.json"))
    for number in range(count):
        model = ModelFacts(name=f"model-{number % 2}", seed=number)
        results.model_copy(update={"model": model}).write(Path(f"results/{number}.json"))


def time_python(size: Size) -> dict[str, dict[str, float]]:
    """The first call's time includes the imports."""
    import m3p

    found: dict[str, dict[str, float]] = {}

    def timed(name: str, call: Callable[[], Any]) -> Any:
        started, result = time.perf_counter(), call()
        found[name] = {"seconds": time.perf_counter() - started}
        return result

    model = timed("Retriever.from_pretrained", lambda: m3p.Retriever.from_pretrained("model"))
    photos = sorted(Path("images").glob("test-*"))
    texts = Path("text.fr").read_text().splitlines()[: len(photos)]
    timed("encode_text", lambda: model.encode_text(texts))
    timed('encode_text, precision="auto"', lambda: model.encode_text(texts, precision="auto"))
    timed("encode_images", lambda: model.encode_images(photos))
    timed("score", lambda: model.score(texts, photos))
    timed("Retriever.search", lambda: model.search("a red circle", photos))
    timed("save_pretrained", lambda: model.save_pretrained("saved"))
    timed("Index.build", lambda: m3p.Index.build("model", "images", "another-index"))
    index = timed("Index", lambda: m3p.Index("index"))
    timed("Index.search", lambda: index.search("a red circle"))
    return found


def in_new_process(function: Callable[[Any], Any], argument: Any) -> Any:
    """So that this one stays small, as a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


def measure(size: Size) -> dict[str, dict[str, float]]:
    found = {}
    with TemporaryDirectory() as scratch, chdir(scratch):
        in_new_process(write_inputs, size)
        for name, command in commands(size).items():
            if name == "table":
                in_new_process(copy_results, size.results)
            found[name] = time_command(command)
            print(f"{name}: {found[name]['seconds']:.1f} s", file=sys.stderr, flush=True)
        return found | in_new_process(time_python, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", metavar="FILE", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    arguments = parser.parse_args()
    publish({name: measure(SIZES[name]) for name in arguments.sizes}, arguments.json)


if __name__ == "__main__":
    main()
