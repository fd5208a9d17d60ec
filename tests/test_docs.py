"""The code in the README and the docs runs, and so do the examples."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.filterwarnings("error::numpyro_yoaso.ConvergenceWarning")
@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page)), page.name, "exec"), {"__name__": "__main__"})


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_api_page_is_current():
    generator = runpy.run_path(ROOT / "docs" / "make_api.py")
    assert generator["PAGE"].read_text() == generator["render"](), "Run docs/make_api.py."


def run_example(script, *arguments):
    environment = {**os.environ, "MPLBACKEND": "Agg", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_quickstart_beats_stock_svi():
    output = run_example("quickstart.py")
    stock, *ours = map(float, re.findall(r"^\w*(?:SVI|SOVI) +(-[\d.]+)", output, re.M))
    assert len(ours) == 3
    assert min(ours) > stock
    assert max(ours) - min(ours) < 0.2
    assert "effect[bmi]" in output


def test_the_clusters_are_the_species(tmp_path):
    output = run_example("clustering.py", "--out", tmp_path)
    assert float(re.search(r"species: ([\d.]+)", output)[1]) > 0.7


def test_a_saved_hierarchy_predicts_in_a_new_process(tmp_path):
    assert "corrected" in run_example("hierarchy.py", "fit", "--out", tmp_path)
    run_example("hierarchy.py", "predict", "--out", tmp_path)
    assert (tmp_path / "hierarchy_prediction.png").exists()


@pytest.mark.parametrize("script", ["workflow.py", "categorical_vae.py"])
def test_examples_draw_their_pictures(script, tmp_path):
    run_example(script, "--quick", "--out", tmp_path)
    assert len(list(tmp_path.glob("*.png"))) >= 2
