"""m3p evaluate"""

import argparse
import signal
from pathlib import Path

from m3p.cli.options import MODEL_HELP, STEP_HELP, Verbs, add_verb, positive, weight
from m3p.distributed.ranks import RankInfo, assigned_rank
from m3p.retrieval.defaults import SHORTLIST
from m3p.utils.files import check_output


def add_to(verbs: Verbs) -> None:
    add = add_verb(verbs, "evaluate", "measure image-text retrieval by language", run).add_argument
    add("model", metavar="MODEL", help=f"{MODEL_HELP}; also a CLIP or SigLIP style model of transformers")
    add("data", metavar="DATA", type=Path)
    add("--split", default="test", help="default: %(default)s")
    add("--languages", nargs="+", help="a result for each; en takes in en-US (default: all that the split has)")
    add("--max-images", type=positive, help="use only the first so many")
    add("--fold-size", type=positive, help="retrieve within folds of so many images; 1000 is the COCO 1K protocol")
    add(
        "--scoring",
        choices=("rerank", "embeddings", "exhaustive"),
        help="exhaustive is the paper's: the matching head on every pair (default: the first that the model allows)",
    )
    add("--shortlist", type=positive, default=SHORTLIST, help="how many a query reranks (default: %(default)s)")
    add("--match-weight", type=weight, help="of the matching head (default: what training chose on val)")
    add("--allow-trained-photos", action="store_true", help="score photos that the model trained on, and count them")
    add("--step", type=positive, help=STEP_HELP)
    add("--images", metavar="DIR", type=Path, help="the photos, for a baseline (default: where they were extracted)")
    add("--json", metavar="FILE", type=Path, help="also write the figures here")


def run(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # SLURM's warning: there is nothing to save, so use the time left
    check_output(arguments.json, '"m3p-results"')

    from m3p.distributed.context import init_distributed
    from m3p.evaluation.evaluate import Evaluation
    from m3p.retrieval.ranking import Ranking

    evaluation = Evaluation(
        arguments.model,
        arguments.data,
        arguments.split,
        arguments.languages,
        arguments.max_images,
        arguments.fold_size,
        Ranking(arguments.scoring, arguments.shortlist, arguments.match_weight),
        arguments.allow_trained_photos,
        arguments.step,
        arguments.images,
    )
    with init_distributed(assigned_rank() or RankInfo()) as distributed:
        results = evaluation.run(distributed)
    if distributed.is_main:
        print(results.table(), *results.notes(), sep="\n")
        if arguments.json:
            results.write(arguments.json)
