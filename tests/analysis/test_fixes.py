"""The advice for a retainer names what the user has to change."""

import pytest

from gpumem_exporter.analysis.fixes import fix_for
from gpumem_exporter.model.retainers import Retainer


@pytest.mark.parametrize(
    ("path", "facts", "words"),
    [
        ("log.handlers[*].buffer[*]", {"container": "list"}, "in log.handlers[*].buffer,"),
        ("history[*][*]", {"container": "list"}, "in history,"),
        ("net.layers[*].lora_A[*]", {"part": "parameters"}, "adapter that is added to net.layers "),
        ("state", {"function": "reply"}, "Calls of reply pile up, and each keeps its state."),
        ("state", {"function": "train", "reason": "autograd_graph"}, ".detach() in state,"),
        ("torch.backends.cuda.cufft_plan_cache", {"reason": "cache"}, "cufft_plan_cache.max_size"),
        ("all_preds.tensors", {"in_library": True}, "Set eval_accumulation_steps"),
        ("seen", {"function": "main", "trend": "enlarging"}, "Move each new part of seen"),
    ],
)
def test_the_fix_fits_what_grows(path, facts, words):
    assert words in fix_for(Retainer(path, **{"trend": "accumulating"} | facts))
