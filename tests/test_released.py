"""What each released version stored still opens, and its run goes on as the experiment that it was."""

import json
import shutil
import subprocess

import pytest

from tests.support import m3p, metrics

pytestmark = pytest.mark.real

ONE_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(params=["a9669c1"])
def released(request, real_data, tmp_path):
    copy = shutil.copytree(real_data.parent / "released" / request.param, tmp_path / "copy")
    subprocess.run(["chmod", "-R", "u+w", copy], check=True)
    return copy


def test_its_run_resumes_with_the_losses_that_it_gave(released):
    expected = json.loads((released / "expected.json").read_text())
    assert "from step 5" in m3p(*expected["resume"], cwd=released, env=ONE_THREAD)
    losses = {str(line["step"]): line["loss"] for line in metrics(released / "run")}
    assert losses == pytest.approx(expected["losses"], abs=1e-5, rel=0)
    m3p("export", "run", "--out", "exported", cwd=released)


def test_its_data_model_and_index_open(released):
    m3p("inspect", "data", cwd=released)
    m3p("evaluate", "model", "data", "--json", "now.json", cwd=released, env=ONE_THREAD)
    assert "at weight 0.5" in json.loads((released / "now.json").read_text())["protocol"]
    now, then = (json.loads((released / name).read_text())["languages"] for name in ("now.json", "results.json"))
    assert {code: each["images_sha256"] for code, each in now.items()} == {
        code: each["images_sha256"] for code, each in then.items()
    }
    # bf16 and fp32 CPUs may order a near tie differently, which moves a mean over 12 photos by 1.4 points.
    assert [each["mean_recall"] for each in now.values()] == pytest.approx(
        [each["mean_recall"] for each in then.values()], abs=3
    )
    assert "| results | 1 |" in m3p("table", "results.json", "now.json", cwd=released)
    m3p("export", "model", "--format", "sentence-transformers", "--out", "embedder", cwd=released)
    m3p("report", "run", cwd=released)
    assert "test-000" in m3p("search", "index", "red circle", "--model", "model", cwd=released)
