"""The demo, from an installed copy and outside the checkout."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import REPOSITORY, m3p

pytestmark = pytest.mark.package


def run(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY).splitlines():
        if (REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        run("git", *command.split(), cwd=folder)
    return folder


def wheel(source, folder):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, source, cwd=folder)
    return next(folder.glob("*.whl"))


def install(requirement, folder):
    """Into a new environment. Returns its m3p."""
    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", requirement, cwd=folder)
    # The dependencies are borrowed, not downloaded again. A path added this way does not bring the editable m3p along.
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import m3p, m3p_configs; print(m3p.__file__, m3p_configs.__file__)", cwd=folder)
    assert all(path.startswith(str(packages)) for path in where.split())
    for script in REPOSITORY.glob("launch/*"):
        assert python.with_name(script.name).read_bytes() == script.read_bytes()
    return python.with_name("m3p")


def demo(program, folder):
    output = m3p("demo", "--out", "out", program=[program], cwd=folder, env={"HF_HUB_OFFLINE": "1"})
    switched, plain = (
        json.loads((folder / "out" / branch / "results.json").read_text())["languages"]
        for branch in ("", "without-switching")
    )
    *_, de, en, es, ru, _, _, search = output.splitlines()
    assert [line.split()[0] for line in (de, en, es, ru)] == list(switched) == ["de", "en", "es", "ru"]
    hits = re.findall(r"\w+-\d+\.png", run(*shlex.split(search), cwd=folder))
    rows = map(json.loads, (folder / "out/sources/captions.jsonl").read_text().splitlines())
    wanted = {row["image"] for row in rows if "blue square" in row["caption"]}  # about one scene in seven
    assert len(hits) == 10 and len(wanted.intersection(hits)) >= 7
    assert hits[0] in (folder / "out" / "hits.html").read_text()
    return switched, plain


def test_the_demo_beats_chance_five_times_over_from_a_wheel_and_resumes_from_a_git_url(source, tmp_path):
    switched, plain = demo(install(wheel(source, tmp_path), tmp_path / "wheel"), tmp_path)
    assert all(each["mean_recall"] >= 5 * each["chance"] > 0 for each in switched.values())
    assert all(switched[code]["mean_recall"] > plain[code]["mean_recall"] for code in ("de", "es", "ru"))

    for part in ("data/captions", "finetune", "model"):
        shutil.rmtree(tmp_path / "out" / part)
    (tmp_path / "out" / "results.json").unlink()
    assert demo(install(f"git+file://{source}", tmp_path / "git"), tmp_path) == (switched, plain)
