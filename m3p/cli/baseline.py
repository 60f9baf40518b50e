"""m3p baseline"""

import argparse
from collections.abc import Callable
from pathlib import Path

from m3p.cli.options import MODEL_HELP, Verbs, add_verb, positive, share, up_to
from m3p.utils.errors import UserError
from m3p.utils.files import check_new_file, check_output, refuse_taken

PLOT_MARK = "m3p baseline table"
PAIRS_HELP = "two words and a rating on each line, as in MEN, WordSim353 and SimLex-999"
ENCODING_HELP = "of {}, such as cp1252 or utf-16 (default: UTF-8)"
VECTORS_HELP = "in word2vec's text or .bin format, or GloVe's"


def add_to(verbs: Verbs) -> None:
    summary = "the Kiela-Bottou experiment: word similarity from text and images"
    steps = verbs.add_parser("baseline", help=summary).add_subparsers(metavar="STEP", required=True)

    add = add_verb(steps, "skipgram", "train word vectors on a corpus", _skipgram).add_argument
    add("files", metavar="FILE", type=Path, nargs="+", help="files or folders, as m3p prepare text takes them")
    add("--field", metavar="NAME", help="the JSON field or the column that holds the text (default: text)")
    add("--encoding", help=ENCODING_HELP.format("the files"))
    add("--out", metavar="VECTORS", type=Path, required=True)
    add("--width", type=up_to(4096), default=100, help="default: %(default)s, as in the paper")
    add("--epochs", type=positive, default=5, help="default: %(default)s")
    add("--workers", type=up_to(256), default=1, help="more are faster, but only 1 is repeatable (default: 1)")

    add = add_verb(steps, "embed", "take word vectors from an m3p model", _embed).add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--pairs", metavar="FILE", type=Path, nargs="+", required=True, help=PAIRS_HELP)
    add("--encoding", help=ENCODING_HELP.format("the pairs"))
    add("--out", metavar="VECTORS", type=Path, required=True)

    add = add_verb(steps, "visual", "make CNN-Mean, CNN-Max and BOVW vectors from photos", _visual).add_argument
    add("images", metavar="IMAGES", type=Path, help="a folder of photos for each word, unless there are --captions")
    add("--pairs", metavar="FILE", type=Path, nargs="+", required=True, help=PAIRS_HELP)
    add("--out", metavar="DIR", type=Path, required=True)
    add("--captions", metavar="SOURCE", type=Path, help="a file of captions or tags, or a prepared data set")
    add("--language", default="en", help="of the captions to use, as a code or name (default: %(default)s)")
    add("--encoding", help=ENCODING_HELP.format("the pairs and captions"))
    add("--cnn", default="microsoft/resnet-50", help="a hub name or folder (default: %(default)s)")
    add("--clusters", type=up_to(10_000), default=100, help="visual words (default: %(default)s)")
    add("--min-images", type=positive, default=1, help="a word with fewer has no vector (default: %(default)s)")
    add("--max-images", type=positive, default=1000, help="for each word (default: %(default)s)")

    add = add_verb(
        steps, "table", "choose α, and print the paper's table and the best and worst pairs", _table
    ).add_argument
    add("--linguistic", metavar="VECTORS", type=Path, required=True, help=VECTORS_HELP)
    add("--visual", metavar="DIR", type=Path, required=True, help="what m3p baseline visual wrote")
    add("--pairs", metavar="FILE", type=Path, nargs="+", required=True, help=PAIRS_HELP)
    add("--plot", metavar="FILE", type=Path, help="also draw the α sweep, as .png, .svg or .pdf")
    add("--json", metavar="FILE", type=Path, help="also write the figures here")
    _add_encodings(add)

    add = add_verb(steps, "score", "score two files of vectors at one α, on all the pairs", _score).add_argument
    add("--linguistic", metavar="VECTORS", type=Path, required=True, help=VECTORS_HELP)
    add("--visual", metavar="VECTORS", type=Path, required=True, help="likewise, such as visual/cnn-mean.txt")
    add("--pairs", metavar="FILE", type=Path, required=True, help=PAIRS_HELP)
    add("--alpha", metavar="A", type=share, default=0.5, help="the linguistic weight (default: %(default)s)")
    add("--json", metavar="FILE", type=Path, help="also write the figures here")
    _add_encodings(add)


def _add_encodings(add: Callable[..., argparse.Action]) -> None:
    """Two options, since ratings from a spreadsheet are usually scored against vectors in UTF-8."""
    add("--encoding", help=ENCODING_HELP.format("the pairs"))
    add("--vectors-encoding", metavar="ENCODING", help=ENCODING_HELP.format("the VECTORS"))


def _words(arguments: argparse.Namespace) -> set[str]:
    from m3p.wordsim.ratings import rated_words, read_ratings

    return rated_words(pair for path in arguments.pairs for pair in read_ratings(path, arguments.encoding))


def _skipgram(arguments: argparse.Namespace) -> None:
    check_new_file(arguments.out)
    from m3p.wordsim.linguistic import skip_gram
    from m3p.wordsim.vectors import write_vectors

    vectors = skip_gram(
        arguments.files, arguments.width, arguments.epochs, arguments.workers, arguments.field, arguments.encoding
    )
    write_vectors(vectors, arguments.out)
    print(f"{arguments.out}: {len(vectors):,} words.")


def _embed(arguments: argparse.Namespace) -> None:
    check_new_file(arguments.out)
    from m3p.wordsim.linguistic import model_vectors
    from m3p.wordsim.vectors import write_vectors

    write_vectors(vectors := model_vectors(arguments.model, _words(arguments)), arguments.out)
    print(f"{arguments.out}: {len(vectors):,} words.")


def _visual(arguments: argparse.Namespace) -> None:
    refuse_taken(arguments.out)
    from m3p.ingest.photos import list_photos
    from m3p.wordsim.labels import by_captions, by_folder, photos_by_word
    from m3p.wordsim.visual import write_visual_vectors

    words, photos = _words(arguments), list_photos(arguments.images, or_shards=False)
    labels = by_folder(photos)
    if arguments.captions:
        labels = by_captions(photos, arguments.captions, arguments.language, arguments.encoding)
    shown = photos_by_word(labels, words, arguments.min_images, arguments.max_images)
    count = write_visual_vectors(arguments.images, shown, arguments.cnn, arguments.clusters, arguments.out)
    print(f"{arguments.out}: {count:,} of the {len(words):,} rated words have photos.")


def _table(arguments: argparse.Namespace) -> None:
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {arguments.plot} must end in .png, .svg or .pdf.")
    if not arguments.visual.is_dir():
        raise UserError(f"--visual {arguments.visual} must be the folder that m3p baseline visual wrote.")
    check_output(arguments.plot, PLOT_MARK)
    check_output(arguments.json, '"m3p-wordsim"')
    from m3p.wordsim.experiment import Experiment
    from m3p.wordsim.show import describe, plot_sweep

    findings = Experiment.read(
        arguments.pairs, arguments.linguistic, arguments.visual, arguments.encoding, arguments.vectors_encoding
    ).run()
    print(describe(findings))
    if arguments.plot:
        plot_sweep(findings, arguments.plot, PLOT_MARK)
    if arguments.json:
        findings.write(arguments.json)


def _score(arguments: argparse.Namespace) -> None:
    check_output(arguments.json, '"m3p-wordsim-score"')
    from m3p.wordsim.agreement import score_files

    vectors = arguments.linguistic, arguments.visual
    score = score_files(arguments.pairs, vectors, arguments.alpha, arguments.encoding, arguments.vectors_encoding)
    for name, each in (("whole", score.whole), ("relevant", score.relevant)):
        value = "undefined" if each.spearman is None else f"{each.spearman:.4f}"
        print(f"{name}: Spearman {value} on {each.pairs:,} of {score.pairs:,} pairs")
    if arguments.json:
        score.write(arguments.json)
