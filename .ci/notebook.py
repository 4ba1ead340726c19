"""Runs the manual's Python example in a real notebook kernel, beside a user's own `data.py` and `model.py`."""

import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

example = re.search(r"```python\n(.*?)```", Path(sys.argv[1]).read_text("utf-8"), re.DOTALL)[1]
for name in ("data", "model"):
    Path(f"{name}.py").write_text("MINE = True\n")
cells = ["import data", *example.split("\n\n\n"), "import model\nassert data.MINE and model.MINE"]
cells.append("assert [run['seed'] for run in study.per_seed if run['test_loss'] < 7] == [0, 1] * 3")
NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])).execute()
print("The notebook ran.")
