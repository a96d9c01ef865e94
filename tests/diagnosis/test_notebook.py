import copy
import os
import sys
from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parents[2] / "examples" / "colab.ipynb"
LAST = """
assert history.history["accuracy"][-1] > 0.9
with tfmulti.scope(**settings):
    split = tfmulti.split_model(keras.models.clone_model(model))
split.split_plan
"""


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpus", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_cells_run_twice_in_one_kernel(where, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(NOTEBOOK.parents[1]))
    if where == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    code = [cell.source for cell in copy.deepcopy(notebook.cells) if cell.cell_type == "code"]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in (*code, *code, LAST)]
    resources = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(
        notebook, timeout=600, startup_timeout=300, resources=resources
    ).execute()

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    tables = [
        output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})
    ]
    assert all("<table>" in table for table in tables)
    words = ("Replica", "Bottleneck", "Parameters")
    assert [sum(word in table for table in tables) for word in words] == [3, 4, 1]
    assert ("share the CPU" in tables[0]) == (where == "cpu")
