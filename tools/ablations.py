"""The paper's ablations, at any scale. The same command again resumes, and then prints a table of mean recall.

    python tools/ablations.py DATA --out DIR --pretrain experiment=paper --finetune experiment=multi30k_all_switched

--pretrain and --finetune are the settings of the full recipe, code-switching included; each row changes one thing.
All the pretraining is one sweep, in which rows share a run if they can, and all the fine-tuning is another.
"""

import argparse
import hashlib
import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from subprocess import run

from m3p.config.compose import load_settings
from m3p.config.sweep import Sweep, SweepRun
from m3p.evaluation.rows import read_rows
from m3p.evaluation.table import Table
from m3p.evaluation.table_formats import markdown
from m3p.model.card import literal
from m3p.objectives.registry import OBJECTIVES
from m3p.runs.checkpoints import Checkpoints
from m3p.utils.errors import UserError
from m3p.utils.files import write_text

M3P = (sys.executable, "-m", "m3p")
NO_SWITCHING = ("data.switching.alpha=0",)


@dataclass(frozen=True)
class Row:
    pretraining: tuple[str, ...] | None = ()  # None goes straight from the encoder to fine-tuning
    tuning: tuple[str, ...] = ()


def ablations(switch_languages: Sequence[str]) -> dict[str, Row]:
    rows = {
        "full": Row(),
        "no-switching-in-pretraining": Row(NO_SWITCHING),
        "no-switching-in-finetuning": Row((), NO_SWITCHING),
        "no-switching": Row(NO_SWITCHING, NO_SWITCHING),
        **{
            f"no-{name}": Row((f"objectives.{name}.enabled=false",))
            for name in OBJECTIVES
            if OBJECTIVES[name].stream != "parallel"
        },
        "no-pretraining": Row(None),
        "no-pretraining-no-switching": Row(None, NO_SWITCHING),
    }
    for languages in switch_languages:
        change = (f"data.switching.languages=[{languages}]",)
        name = f"switch-{languages.replace(',', '-')}"
        rows |= {name: Row(change, change), f"no-pretraining-{name}": Row(None, change)}
    return rows


@dataclass(frozen=True)
class Study:
    data: dict[str, Path]  # by verb
    out: Path
    recipes: dict[str, list[str]]  # by verb
    seeds: Sequence[int]
    launcher: Sequence[str]

    def train(self, rows: Mapping[str, Row]) -> dict[str, list[Path]]:
        """Returns each row's fine-tuning runs, one for each seed."""
        encoder = load_settings("pretrain", self._settings("pretrain", [])).model
        pretraining, tuning = [], {}
        for name, row in rows.items():
            if row.pretraining is None:
                start = [f"init={encoder.init}", f"model.layers={encoder.layers or 'null'}"]
            else:
                pretraining.append(config := self._write_config("pretrain", row.pretraining))
                start = [f"init={self._folder('pretrain', config, '${seed}')}"]
            tuning[name] = self._write_config("finetune", [*start, *row.tuning])
        if pretraining:
            self._sweep("pretrain", pretraining)
        self._sweep("finetune", tuning.values())
        return {name: [self._folder("finetune", each, seed) for seed in self.seeds] for name, each in tuning.items()}

    def table(self, runs: Mapping[str, Sequence[Path]], data: Path, split: str) -> str:
        """In Markdown, after evaluating the runs that have no result yet."""
        name = f"{split}-{_digest([str(data)])}.json"
        todo = sorted({each for its in runs.values() for each in its if not (each / name).exists()})

        def evaluate(folder: Path) -> None:
            _run([*self.launcher, "evaluate", str(folder), str(data), "--split", split, "--json", str(folder / name)])

        # Jobs for SLURM can all wait at once. Any other launcher has one machine's memory.
        with ThreadPoolExecutor(len(todo) + 1) as pool:
            list((pool.map if Path(self.launcher[0]).name == "sbatch" else map)(evaluate, todo))
        rows = read_rows([], [(row, [each / name for each in its]) for row, its in runs.items()])
        return markdown(Table.of(rows), 1)

    def _settings(self, verb: str, changes: Sequence[str]) -> list[str]:
        return [*self.recipes[verb], *changes, f"data.root={self.data[verb]}", f"run_dir={self.out / verb}"]

    def _folder(self, verb: str, config: str, seed: int | str) -> Path:
        return self.out / verb / f"recipe={config}+seed={seed}"

    def _write_config(self, verb: str, changes: Sequence[str]) -> str:
        """All of a run's settings, as a Hydra config. Returns its name.

        That comes from the settings, so a changed recipe never picks up another's run.
        """
        overrides = self._settings(verb, changes)
        name, values = f"r{_digest([verb, *overrides])}", load_settings(verb, overrides).to_dict()
        # As written, since a pretrained run's name holds the seed, which the sweep fills in.
        values["model"]["init"] = dict(each.split("=", 1) for each in changes).get("init", values["model"]["init"])
        write_text(self.out / f"configs/recipe/{name}.yaml", f"# @package _global_\n{json.dumps(values, indent=1)}\n")
        return name

    def _sweep(self, verb: str, configs: Iterable[str]) -> None:
        overrides = [
            f"hydra.searchpath=['file://{self.out / 'configs'}']",
            f"+recipe=choice({','.join(dict.fromkeys(configs))})",
            f"seed=choice({','.join(map(str, self.seeds))})",
        ]
        runs = list(Sweep(verb, overrides))
        if todo := [str(number) for number, each in enumerate(runs) if not _finished(verb, each)]:
            _run([*self.launcher, verb, "--multirun", *overrides], SBATCH_ARRAY_INX=",".join(todo))
        # A preempted run exits with 0 too.
        if stopped := [each.folder for each in runs if not _finished(verb, each)]:
            raise UserError(f"{stopped[0]} was stopped before its end. The same command resumes.")


def _finished(verb: str, sweep_run: SweepRun) -> bool:
    last_step = load_settings(verb, sweep_run.overrides).trainer.max_steps
    return any(checkpoint.step >= last_step for checkpoint in Checkpoints(sweep_run.folder).all())


def _digest(settings: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(settings).encode()).hexdigest()[:10]


def _run(command: Sequence[str], **variables: str) -> None:
    print(f"+ {shlex.join(command)}", file=sys.stderr, flush=True)
    if status := run(command, stdout=sys.stderr, env=os.environ | variables).returncode:
        raise UserError(f"That command failed with status {status}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", metavar="DATA", type=Path)
    add("--out", metavar="DIR", type=Path, required=True)
    add("--pretrain", metavar="SETTINGS", type=shlex.split, required=True)
    add("--finetune", metavar="SETTINGS", type=shlex.split, required=True)
    add("--finetune-data", metavar="DATA", type=Path, help="if it is not what is pretrained on")
    add("--rows", nargs="+", help=f"default: all, which are {', '.join(ablations([]))} and those of --switch-languages")
    add(
        "--switch-languages",
        metavar="de,fr",
        nargs="+",
        default=[],
        help="adds switch-de-fr and no-pretraining-switch-de-fr",
    )
    add("--seeds", type=int, nargs="+", default=[0])
    add("--split", default="test")
    add("--also-test", metavar="DATA", type=Path, nargs="+", default=[], help="more data sets to evaluate on")
    add("--launcher", type=shlex.split, default=M3P, help="such as 'sbatch --wait OPTIONS m3p.sbatch'")
    arguments = parser.parse_args()

    rows = ablations(arguments.switch_languages)
    for name in set(arguments.rows or []) - rows.keys():
        parser.error(f"there is no row {name}")
    data = {"pretrain": arguments.data.resolve(), "finetune": (arguments.finetune_data or arguments.data).resolve()}
    recipes = {"pretrain": arguments.pretrain, "finetune": arguments.finetune}
    study = Study(data, arguments.out.resolve(), recipes, arguments.seeds, arguments.launcher)
    try:
        runs = study.train({name: rows[name] for name in arguments.rows or rows})
        tables = study.table(runs, data["finetune"], arguments.split)
        for other in arguments.also_test:
            tables += f"\nOn {literal(other.name)}:\n\n{study.table(runs, other.resolve(), arguments.split)}"
    except UserError as error:
        sys.exit(f"ablations: {error}")
    write_text(study.out / f"{arguments.split}.md", tables)
    print(tables, end="")


if __name__ == "__main__":
    main()
