"""The examples, the notebooks and the manual's code all run."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import torchhk

ROOT = Path(__file__).parents[1]
PAGES = "api", "data", "distances", "learning", "log_kernel", "methods", "migrating", "networks", "sampling"
PAGES += "matching", "vectors", "matern"


def load_example(name):
    """Return the `main` function of an example script."""
    return runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"))["main"]


def test_a_sphere_takes_on_an_ellipsoids_signature(device):
    losses = load_example("fit_shape")(device=device)
    assert losses[-1] < losses[0] / 100


def test_a_diffusion_time_is_recovered(device):
    assert load_example("recover_time")(0.37, device) == pytest.approx(0.37, rel=0.01)


@pytest.mark.slow
def test_the_classifier_learns_shrec11(data, device):
    assert load_example("classify")(data / "shrec11.tar.xz", device=device) >= 0.95


QUICK_START, *SLOW_NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"), key=lambda path: int(path.stem.split("_")[0]))
NOTEBOOKS = [QUICK_START, *(pytest.param(path, marks=pytest.mark.slow) for path in SLOW_NOTEBOOKS)]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHHK_SMALL", "1")
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.default_compile_policy
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_code_of_a_page_runs_without_compiling(page, tmp_path, monkeypatch):
    monkeypatch.setattr("torchhk._stochastic.stepping.compile_function", None)
    if page != "README.md":  # which checks the default size; a smaller basis is quicker to find
        monkeypatch.setattr("torchhk._heat.log_kernel.MAX_BASIS_FUNCTIONS", 400)
    monkeypatch.chdir(tmp_path)
    torchhk.io.write_ply("shape.ply", *torchhk.shapes.creature(subdivisions=3))
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, names)


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    public = [*torchhk.__all__, *(name for name in dir(torchhk.Manifold) if not name.startswith("_"))]
    assert [name for name in public if not re.search(rf"`[\w.]*\b{name}\b", page)] == []
