"""A notebook's Out keeps the result of each cell."""

import nbclient
import nbformat

SET_UP = """
import time, torch
from common import cap, mlp
cap(3)
net = mlp()
def embed():
    with torch.no_grad():
        return net(torch.randn(24000, 2048, device="cuda"))
"""
cells = [SET_UP, *["time.sleep(1.5)\nembed()"] * 16, "time.sleep(8)"]
notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
nbclient.NotebookClient(notebook, allow_errors=True, kernel_name="python3").execute()
