import os
import re
import tempfile
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_a_notebook_is_stored_with_outputs_that_name_no_folder(path):
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert pictures(notebook)
    for output in outputs(notebook):
        assert output.output_type != "error"
        text = output.get("text") or output.data.get("text/plain", "")
        assert not re.search(r"(^|[\s'\"(])(/\w+/|[A-Z]:\\)", text)


@each_notebook
def test_a_notebook_runs_and_leaves_its_folder_empty(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    # With no folders to search, the kernel is this environment's own, whatever the user has installed.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), ip="127.0.0.1")
    client = NotebookClient(notebook, kernel, timeout=600, resources={"metadata": {"path": tmp_path}})
    with tempfile.TemporaryDirectory() as settings:
        client.execute(cleanup_kc=True, env={**os.environ, "IPYTHONDIR": settings})
    assert pictures(notebook) == stored
    assert not list(tmp_path.iterdir())
