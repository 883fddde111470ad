"""What `run` must say of each program here. The truths in truth.json are model-labelled.

The programs are modelled on public bug reports. `gib` is the most that one takes of the card.
"""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).parent
TRUTHS = json.loads((FOLDER / "truth.json").read_text())

# For each program that does not fit: how its first advice begins, and the edit that follows it.
ADVICE_FOLLOWED = {
    "nofit_adam": ("Use an optimizer with less state", "optim.AdamW", "optim.Adafactor"),
    "nofit_activations": (
        "Use activation checkpointing",
        "opt = ",
        "model.gradient_checkpointing_enable()\nopt = ",
    ),
    "outlier_batch": ("Truncate or split", "(8, length)", "(8, min(length, 290))"),
    "nofit_card": ("Truncate or split", "(8, length)", "(8, min(length, 128))"),
    "jax_beside_torch": (
        "Set XLA_PYTHON_CLIENT_PREALLOCATE=false",
        "import jax.numpy",
        "import os\nos.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'false'\nimport jax.numpy",
    ),
}


def check(name, account):
    """`account` is what `run --json` wrote."""
    truth, process = TRUTHS[name], account["processes"][0]
    death = process["out_of_memory"] or {}
    if truth.get("leak"):
        assert (process["verdict"], death.get("cause", "leak")) == ("leak", "leak")
    else:
        assert process["verdict"] != "leak"
        assert re.fullmatch(truth.get("cause", ""), death.get("cause", "")), death
    if "retainer" in truth:
        first = [f"{each['path']} {each['reason']}" for each in process["retainers"][:1]]
        assert re.search(truth["retainer"], "".join(first)), first
    if "line" in truth:
        lines = (FOLDER / truth["line"]).read_text().splitlines()
        marked = next(
            number for number, text in enumerate(lines, 1) if "# LEAK" in text or "// LEAK" in text
        )
        frames = [frame for site in process["sites"][:1] for frame in (site, *site["stack"])]
        places = [(Path(frame["file"] or "").name, frame["line"]) for frame in frames]
        assert (truth["line"], marked) in places, places
    if "largest" in truth:
        assert max(death["breakdown"], key=death["breakdown"].get) == truth["largest"], death
    if "grew_in" in truth:
        assert process["grew_in"] == truth["grew_in"]
    if "says" in truth:
        assert re.search(truth["says"], death["why"]), death
    if name in ADVICE_FOLLOWED:
        assert death["steps"][0].startswith(ADVICE_FOLLOWED[name][0]), death["steps"]
