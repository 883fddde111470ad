"""What filled a pool when an allocation failed, and the changes that would make room.

The advice follows from the split. The sizes that it gives are estimates from that split.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpumem_exporter.analysis.fixes import name_of
from gpumem_exporter.analysis.retention import (
    is_key_value_cache,
    is_librarys_local,
    is_optimizer_state,
)
from gpumem_exporter.model.retainers import Contents, Input, Retainer
from gpumem_exporter.model.units import size

PART_NAMES = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "other": "other variables",
    "unknown": "not traced",
}
_SHOWN_SHARE = 0.01  # of live bytes, for a part to be listed
_WORTHWHILE_SHARE = 0.1  # of live bytes, for a variable to be named or a change to be advised
_UNUSUAL_FACTOR = 1.5  # an input with this many times its usual elements is an outlier
_MAX_VARIABLES = _MAX_STEPS = 3
_STEP_COUNTERS_SHARE = 0.05  # of the parameters, for what else is in an optimizer's state
# Adam and its variants keep two tensors for each parameter, or three with AMSGrad.
_ADAM = re.compile(r"Adam|Lamb", re.IGNORECASE)
_ALREADY_SMALL = re.compile(r"[48]bit|CPU", re.IGNORECASE)


class _Step(NamedTuple):
    text: str
    frees: float  # bytes


def split(contents: Contents) -> str:
    """Return the parts, largest first, such as "2.3 GiB optimizer state, 1.2 GiB parameters"."""
    total, phrases = sum(contents.breakdown.values()), []
    for part, amount in sorted(contents.breakdown.items(), key=lambda item: -item[1]):
        if amount and amount >= _SHOWN_SHARE * total:
            variables = large_variables(contents) if part == "other" else ()
            named = ", ".join(f"{name_of(each)} {size(each.bytes)}" for each in variables)
            phrases.append(f"{size(amount)} {PART_NAMES[part]}{f' ({named})' if named else ''}")
    return ", ".join(phrases)


def large_variables(contents: Contents) -> list[Retainer]:
    """Return the largest variables that are no part of the model or of the step."""
    least = _WORTHWHILE_SHARE * sum(contents.breakdown.values())
    others = [each for each in contents.largest if each.part == "other" and each.bytes >= least]
    return others[:_MAX_VARIABLES]


def what_differed(contents: Contents) -> str:
    """Say how the failing step differed from earlier ones, or return "" if that is not known."""
    if (outlier := _outlier(contents)) and outlier.usual_shape:
        return (
            f"In this step {outlier.path} was {_shape(outlier.shape)}; the largest seen before "
            f"was {_shape(outlier.usual_shape)}."
        )
    if contents.phase == "optimizer":
        if contents.breakdown.get("optimizer", 0) < _adam_state_bytes(contents):
            return f"It was in the first step of {contents.optimizer}, which creates its state."
        return "It was in the optimizer's step."
    if contents.phase == "forward" and contents.model_training is False and contents.graph_bytes:
        return "It was evaluating the model with autograd on."
    return f"It was in the {contents.phase} pass." if contents.phase else ""


def remedies(contents: Contents, requested_bytes: int, room_bytes: int) -> list[str]:
    """Return what to change, best first. `room_bytes` is the most that the pool could hold.

    Changes that leave the results as they are come first, then those for the largest part. A change
    that can't free what is known to be missing comes last.
    """
    needs = _needs(contents)
    missing = sum(needs.values()) + requested_bytes - room_bytes
    by_part = [
        (needs["activations"], _for_activations(contents)),
        (needs["optimizer"], _for_optimizer(contents)),
        (needs["parameters"] + needs["gradients"], _for_model(contents, needs)),
        (needs["other"], _for_variables(contents)),
    ]
    by_part.sort(key=lambda pair: -pair[0])
    steps = [*_for_mistakes(contents), *(step for _, group in by_part for step in group)]
    least = _WORTHWHILE_SHARE * sum(contents.breakdown.values())
    steps = [step for step in steps if step.frees >= max(1, least)]
    steps.sort(key=lambda step: step.frees < missing - requested_bytes)
    return [step.text for step in steps[:_MAX_STEPS]]


def _needs(contents: Contents) -> dict[str, int]:
    """Return the bytes of each part, with what a whole step of training would add to them."""
    needs = dict.fromkeys(PART_NAMES, 0) | contents.breakdown
    if contents.optimizer and contents.model_training is not False:
        needs["gradients"] = max(needs["gradients"], contents.trainable_bytes)
        whole = _adam_state_bytes(contents) + _step_temporary_bytes(contents)
        needs["optimizer"] = max(needs["optimizer"], whole)
    return needs


def _adam_state_bytes(contents: Contents) -> int:
    is_adam = _ADAM.search(contents.optimizer) and not _ALREADY_SMALL.search(contents.optimizer)
    if not (is_adam and contents.trainable_bytes):
        return 0
    held = sum(each.bytes for each in contents.largest if is_optimizer_state(each))
    copies = math.ceil(held / contents.trainable_bytes - _STEP_COUNTERS_SHARE)
    return max(2, copies) * contents.trainable_bytes


def _step_temporary_bytes(contents: Contents) -> int:
    """PyTorch's Adam updates all parameters at once, through a temporary as large as they are."""
    in_step = contents.phase == "optimizer" and contents.optimizer in ("Adam", "AdamW")
    return contents.trainable_bytes if in_step else 0


def _outlier(contents: Contents) -> Input | None:
    """Return an input that was far larger than in earlier steps; the model's own if possible."""
    outliers = [
        each
        for each in contents.inputs
        if each.usual_shape
        and math.prod(each.shape) >= _UNUSUAL_FACTOR * max(1, math.prod(each.usual_shape))
    ]
    return max(outliers, key=lambda each: each.fed_to_model, default=None)


def _shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _for_mistakes(contents: Contents) -> Iterator[_Step]:
    if (outlier := _outlier(contents)) and outlier.usual_shape:
        usual_share = math.prod(outlier.usual_shape) / math.prod(outlier.shape)
        frees = contents.breakdown.get("activations", 0) * (1 - usual_share)
        yield _Step(
            f"Truncate or split such inputs, so that {outlier.path} has no more elements than "
            f"{_shape(outlier.usual_shape)}: frees about {size(frees)}.",
            frees,
        )
    if contents.model_training is False:
        frees = contents.graph_bytes
        yield _Step(f"Evaluate under torch.no_grad(): frees {size(frees)}.", frees)


def donation(contents: Contents, requested_bytes: int) -> list[str]:
    """Return the advice for a JAX step that failed while it made a second copy of its state.

    XLA takes a step's temporaries in one piece, so a small request is for one of its outputs.
    """
    state = sum(contents.breakdown.get(part, 0) for part in ("parameters", "optimizer"))
    in_jax = sum(each.bytes for each in contents.largest if is_librarys_local(each))
    outputs = contents.breakdown.get("unknown", 0) + in_jax
    if not (0 < requested_bytes <= state / 2 and outputs >= _WORTHWHILE_SHARE * state):
        return []
    return [
        "Give jax.jit donate_argnums for the parameters and the optimizer's state, so that a step "
        f"does not hold them twice: frees up to {size(state)}."
    ]


def _for_activations(contents: Contents) -> Iterator[_Step]:
    activations, saved = contents.breakdown.get("activations", 0), contents.graph_bytes
    # A forward pass that failed on its way needs more than was seen, so halving may not do.
    if saved >= activations / 2 and contents.model_training is not False:
        yield _Step(
            "Use activation checkpointing (model.gradient_checkpointing_enable(), or "
            f"torch.utils.checkpoint on each block): frees most of {size(saved)}.",
            saved,
        )
        if not (contents.optimizer or contents.breakdown.get("gradients")):
            text = f"If it does not train, run it under torch.no_grad(): frees {size(saved)}."
            yield _Step(text, saved)
    batch = next((each for each in contents.inputs if each.fed_to_model and each.shape), None)
    half = activations / 2
    if batch and batch.shape[0] == 1:
        yield _Step(f"Use shorter or smaller inputs: half as large frees about {size(half)}.", half)
    else:
        now = f" (now {batch.shape[0]})" if batch else ""
        accumulate = ", and accumulate gradients" if contents.optimizer else ""
        text = f"Use a smaller batch{now}{accumulate}: half as large frees about {size(half)}."
        yield _Step(text, half)
    if contents.parameter_type == "float32":
        text = f"Run the forward pass under torch.autocast in bfloat16: frees up to {size(half)}."
        yield _Step(text, half)


def _for_optimizer(contents: Contents) -> Iterator[_Step]:
    if temporary := _step_temporary_bytes(contents):
        text = f"Pass fused=True to {contents.optimizer}: frees {size(temporary)} in its step."
        yield _Step(text, temporary)
    if state := _adam_state_bytes(contents):
        yield _Step(
            f"Use an optimizer with less state: {contents.optimizer} needs {size(state)} at any "
            f"batch size. Adafactor frees nearly all of that, and 8-bit Adam {size(0.75 * state)}.",
            state + temporary,
        )
    elif state := contents.breakdown.get("optimizer", 0):
        text = f"Offload the optimizer's state to the CPU, or shard it: frees up to {size(state)}."
        yield _Step(text, state)


def _for_model(contents: Contents, needs: dict[str, int]) -> Iterator[_Step]:
    state = _adam_state_bytes(contents) or needs["optimizer"]
    parameters, training = needs["parameters"], needs["gradients"] + state
    if contents.parameter_type in ("float32", "float64"):
        frees = (parameters + training) / 2
        yield _Step(f"Keep the model in bfloat16: frees {size(frees)}.", frees)
    if training and contents.trainable_bytes > parameters / 2:
        text = f"Train only adapters (LoRA) or some layers: frees most of {size(training)}."
        yield _Step(text, training)
    text = f"Quantize the weights, or shard them over GPUs: frees most of {size(parameters)}."
    yield _Step(text, 0.75 * parameters)


def _for_variables(contents: Contents) -> Iterator[_Step]:
    variables = large_variables(contents)
    if cached := sum(each.bytes for each in variables if is_key_value_cache(each)):
        text = f"Generate fewer tokens or sequences at once: their cache holds {size(cached)}."
        yield _Step(text, cached)
    for variable in variables:
        name, amount = name_of(variable), size(variable.bytes)
        if variable.capacity:
            text = f"Lower the capacity of {name} ({variable.capacity:,}): it holds {amount}."
            yield _Step(text, variable.bytes)
        elif not (is_key_value_cache(variable) or is_librarys_local(variable)):
            text = f"Delete {name} once it is used, or keep it on the CPU: frees {amount}."
            yield _Step(text, variable.bytes)
