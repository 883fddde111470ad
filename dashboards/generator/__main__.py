from pathlib import Path

from . import render

for name, text in render().items():
    (Path(__file__).resolve().parents[1] / name).write_text(text)
