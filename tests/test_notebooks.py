"""Each notebook runs at smaller settings, and its results are what its prose says."""

import shutil
import subprocess
import sys
from importlib import import_module, metadata
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

NOTEBOOKS = {
    path.stem: nbformat.read(path, as_version=4)
    for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
}

# Time limits are generous where the work ends by itself, so a slow machine gives the same results.
SMALLER = {
    "1_four_scenarios": {"QUERY_BUDGETS": [0, 10], "WEIGHT_BUDGETS": [22], "SECONDS": 300},
    "2_your_own_family": {"QUERY_BUDGETS": [4], "CELLS": 4, "SECONDS": 300},
    "3_train_attack_certify": {"STEPS": 100, "SEEDS": 2, "TOLERANCE": 0.02},
    "4_counterexample": {"SAMPLES": 101},
    "5_accelerator": {"CPU_SIDE": 256, "HIDDEN": 8, "POPULATION": 2, "ACCURACIES": [0.1, 0.01]},
}

PROMISED = {
    "1_four_scenarios": """
symbols = ["".join(r.symbol for r in c.relations().values()) for c in found.values()]
assert symbols == ["==", "<<", "=<", "<="], symbols
assert pair.lower >= 0.5
""",
    "2_your_own_family": """
assert abs(worst["agent"].lower - 1 / 32) < 1e-6
assert worst["fixed"].lower == pair.lower == 0.5
assert [c.relation("IC_G", "A_G").symbol for c in curves["steps"]] == ["=", "<", "="]
assert {c.relation("IC_G", "A_G").symbol for c in curves["spikes"]} == {"="}
""",
    "3_train_attack_certify": """
assert agent.size <= WEIGHTS
assert errors.mean() < attack.lower <= certificate.upper < np.inf
assert profile.task_errors.max() <= certificate.upper
assert abs(error(task, x) - attack.lower) < 1e-12
""",
    "4_counterexample": """
assert abs(worst.lower - 2 / 7) < 1e-6
assert (claim.status, scenario.realizable.symbol) == ("refuted", "=")
assert abs(pair.lower - 0.5) < 1e-12
assert repaired.hard.folds == 45
""",
    "5_accelerator": """
assert all(0 < r.lower <= 4.0**-4 + 1e-12 for r in [result, single, *found])
assert summary.ran == 2
assert all(run["lower"] <= run["learner.eps"] for run in summary.records)
""",
}

# A tight box would draw each figure twice.
FRESH = "%reset -f\n%config InlineBackend.print_figure_kwargs = {'bbox_inches': None, 'dpi': 40}"


def tagged(notebook, tag):
    (index,) = (n for n, cell in enumerate(notebook.cells) if tag in cell.metadata.get("tags", []))
    return index


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel for all, so that they share imports and compiled code."""
    manager = AsyncKernelManager()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MPLBACKEND", raising=False)  # the kernel then draws inline
        patch.setenv("IPYTHONDIR", str(folder := tmp_path_factory.mktemp("kernel")))
        patch.setenv("TMPDIR", str(folder))
        run_sync(manager.start_kernel)(cwd=folder)
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_and_keeps_its_promises(name, kernel):
    notebook, code = nbformat.from_dict(NOTEBOOKS[name]), nbformat.v4.new_code_cell
    overrides = [f"assert {key}; {key} = {value}" for key, value in SMALLER[name].items()]
    notebook.cells.insert(tagged(notebook, "parameters") + 1, code("\n".join(overrides)))
    notebook.cells = [code(FRESH), *notebook.cells, code(PROMISED[name])]
    client = NotebookClient(notebook, km=kernel, timeout=600)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 3
    assert [output.text for output in outputs if "Warning" in output.get("text", "")] == []


def test_they_are_stored_clean_and_open_alike():
    assert NOTEBOOKS.keys() == SMALLER.keys()
    for notebook in NOTEBOOKS.values():
        nbformat.validate(notebook)
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        assert not any(cell.outputs or cell.execution_count for cell in cells)
        assert cells[0].source == install_cell()


def install_cell():
    notebook = NOTEBOOKS["1_four_scenarios"]
    return notebook.cells[tagged(notebook, "install")].source


@pytest.fixture
def install(monkeypatch):
    """Run the first cell on a pretended runtime, and return what it asks pip for."""

    def run(source, packages=(), gpu=False, status=0):
        asked = []

        def pip(command, **_):
            asked.append(command[-1])
            run.pins = [word for word in command if "==" in word]
            return SimpleNamespace(returncode=status, stderr="no such repository")

        found = [SimpleNamespace(name=name) for name in packages]
        with monkeypatch.context() as patch:
            patch.setattr(metadata, "distributions", lambda: found)
            patch.setattr("shutil.which", lambda name: gpu and name == "nvidia-smi")
            patch.setattr(subprocess, "run", pip)
            patch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
            exec(install_cell().replace('SOURCE = ""', f"SOURCE = {str(source)!r}"), {})
        return asked

    return run


def test_the_first_cell_installs_from_the_source_with_the_right_extra(install, tmp_path):
    (wheel := tmp_path / "my files.whl").touch()
    url = f"{tmp_path.as_uri()}/repository"
    assert install(wheel) == [f"jaxadapt @ {wheel.as_uri()}"]
    assert install(url, gpu=True) == [f"jaxadapt[cuda] @ git+{url}"]
    assert install(f"git+{url}@main", ["libtpu"]) == [f"jaxadapt[tpu] @ git+{url}@main"]
    assert install("", ["jaxadapt"]) == []


def test_the_first_cell_keeps_what_is_loaded_but_for_jax(install, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", import_module("matplotlib"))
    monkeypatch.delitem(sys.modules, "scipy", raising=False)
    install(tmp_path)
    assert install.pins == [f"{name}=={metadata.version(name)}" for name in ("matplotlib", "numpy")]


@pytest.mark.parametrize("source", ["", "jaxadapt", "missing.whl"])
def test_the_first_cell_never_installs_by_name(install, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="Set SOURCE"):
        install(source)


def test_the_first_cell_reports_pip_and_a_stale_jax(install, tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="no such repository"):
        install(tmp_path, status=1)
    monkeypatch.setattr(sys.modules["jax"], "__version__", "0.7.2")
    with pytest.raises(RuntimeError, match="older jax is still loaded"):
        install(tmp_path)


def test_a_lost_runtime_costs_the_study_one_run(tmp_path, monkeypatch):
    """On a pretended Drive that, like Colab's, is sure to keep only what was flushed."""
    cloud, mounted, flushed = tmp_path / "cloud", tmp_path / "drive", []
    (cloud / "MyDrive").mkdir(parents=True)

    def flush_and_unmount():
        flushed.append(mounted)
        if len(flushed) == 4:  # after the download and two runs
            shutil.rmtree(mounted)
            raise KeyboardInterrupt
        shutil.rmtree(cloud)
        mounted.rename(cloud)

    drive = SimpleNamespace(
        mount=lambda path: shutil.copytree(cloud, path), flush_and_unmount=flush_and_unmount
    )
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(drive=drive))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def runtime():
        notebook, names = NOTEBOOKS["5_accelerator"], {}
        settings = tagged(notebook, "parameters")
        for cell in notebook.cells[settings : settings + 2]:
            exec(cell.source, names)
        names |= {"side": 32, "ACCURACIES": [0.5, 0.2, 0.1], "DRIVE_FOLDER": "studies"}
        exec(notebook.cells[tagged(notebook, "study")].source, names)
        names["plt"].close()
        return names["summary"]

    with pytest.raises(KeyboardInterrupt):
        runtime()
    assert runtime().ran == 1
    assert len((cloud / "MyDrive/studies/accuracy/accuracy.jsonl").read_text().splitlines()) == 3
