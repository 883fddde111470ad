"""The zoo's programs, and what `run` must say of each."""

import re
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent
HEALTHY = ("steady", "levelled_off")
LEFT_FREE = {"crowded": 3072, "full": 100}  # MiB, by a neighbour
NO_LEAK = (*HEALTHY, "growing", "too_short")


class Case(NamedTuple):
    command: str
    verdicts: tuple = HEALTHY  # of its most telling process; empty if none may be listed
    cause: str | None = None
    line: str = ""  # the marker on the line that leaks
    status: int = 0
    processes: int = 1
    card: str = "shared"  # or "alone", or one of LEFT_FREE
    advice: str = ""  # words of its first advice

    @property
    def name(self):
        return "-".join(re.sub(r"(?:with_)?([a-z]+)\w*\.py", r"\1", self.command).split())


def leak(command, line=None, **more):
    return Case(command, ("leak",), line=command.split()[-1] if line is None else line, **more)


def fatal_leak(command, line=None, **more):
    return leak(command, line, cause="leak", status=1, **more)


def death(command, cause, **more):
    return Case(command, NO_LEAK, cause, status=1, **more)


CASES = [
    leak("with_torch.py kept_outputs"),
    leak("with_torch.py kept_graph", advice=".detach() in total"),
    leak("with_torch.py long_kept_graph"),
    leak("with_torch.py kept_gradients"),
    leak("with_torch.py each_epoch"),
    leak("with_torch.py slow_under_swings"),
    leak("with_torch.py server_at_its_limit"),
    leak("torchrun with_torch.py under_torchrun", "worker", processes=2),
    leak("with_torch.py spawned_workers", "worker", processes=2),
    leak("with_torch.py forked_worker", "worker"),
    leak("with_torch.py beside_native_leak", ""),
    leak("with_libraries.py lightning_callback"),
    leak("with_libraries.py transformers_logits"),
    leak("with_jax.py kept_metrics", "jax_loop"),
    leak("with_cupy.py kept_frames", "cupy_solver"),
    leak("with_cupy.py on_a_thread", "cupy_solver"),
    leak("with_cupy.py refits"),
    leak("with_torch.py kept_models"),
    Case("with_torch.py concatenates", ("growing",), line="concatenates"),  # one larger value
    leak("with_torch.py many_small_tensors"),
    leak("with_torch.py with_async_allocator", ""),
    leak("with_jax.py without_a_pool", "jax_loop"),
    fatal_leak("with_jax.py without_preallocation", "jax_loop"),
    fatal_leak("with_torch.py with_expandable_segments", "dies_in_seconds"),
    leak("native 2 300 30", ""),
    fatal_leak("with_torch.py inside_warm_cache"),
    fatal_leak("with_torch.py dies_in_seconds"),
    fatal_leak("with_torch.py kept_by_no_object"),
    fatal_leak("with_torch.py carries_its_state"),
    fatal_leak("with_torch.py catches_and_exits"),
    fatal_leak("with_jax.py fills_its_pool", "jax_loop"),
    fatal_leak("with_jax.py catches_and_exits", "jax_loop"),
    fatal_leak("with_cupy.py reaches_its_limit", "cupy_solver"),
    fatal_leak("native 1200 600 60", "", card="alone"),
    death("torch_deaths.py fragments", "fragmentation"),
    death("with_jax.py fragments", "fragmentation"),
    death("with_cupy.py fragments", "fragmentation"),
    death("torch_deaths.py one_large_request", "large_request"),
    death("with_jax.py one_large_request", "large_request"),
    death("with_cupy.py one_large_request", "large_request"),
    death("torch_deaths.py too_deep", "does_not_fit"),
    death("torch_deaths.py convolution_too_large", "does_not_fit"),
    death("with_libraries.py timm_batch_too_large", "does_not_fit"),
    death("with_libraries.py transformers_too_long", "does_not_fit"),
    death("torch_deaths.py slow_first_step", "does_not_fit"),
    death("torch_deaths.py loads_slowly", "does_not_fit"),
    death("with_jax.py too_many_weights", "does_not_fit"),
    death("with_cupy.py too_many_grids", "does_not_fit"),
    death("torch_deaths.py crowded_out", "neighbour", card="crowded"),
    death("with_jax.py crowded_out", "neighbour", card="crowded"),
    death("with_cupy.py crowded_out", "neighbour", card="crowded"),
    death("torch_deaths.py gets_no_context", "neighbour", card="full"),
    Case("torch_healthy.py loads_then_answers_once", NO_LEAK),
    Case("torch_healthy.py longer_inputs"),
    Case("torch_healthy.py replay_buffer"),
    Case("torch_healthy.py finds_its_batch_size"),
    Case("torch_healthy.py generates_text"),
    Case("torch_healthy.py loads_data_with_workers"),
    Case("torch_healthy.py records_its_own_history"),
    Case("torch_healthy.py replays_a_graph"),
    Case("torch_healthy.py compiled"),
    Case("torch_healthy.py brief", ("too_short",)),
    Case("torch_healthy.py starts_no_context", (), processes=0),
    Case("with_libraries.py transformers_trainer"),
    Case("with_libraries.py timm_training"),
    Case("with_jax.py bounded_history"),
    Case("with_jax.py retries_smaller"),
    Case("with_cupy.py pool_plateau"),
    Case("with_cupy.py halves_its_chunks"),
    Case("native 4 100 30"),
    leak("retained.py stored_errors", advice="Store the error's text in errors"),
    leak("retained.py repeated_hooks", advice="Register the hook once"),
    Case("retained.py four_epochs", ("leak",), line="four_epochs", advice="snapshots"),
    Case("retained.py trims_its_list"),
    Case("retained.py clears_each_epoch"),
    Case("retained.py joins_its_pieces", (*HEALTHY, "growing")),
    Case("retained.py preloads_then_waits"),
    death("retained.py forgotten_checkpoint", "does_not_fit", advice="Delete checkpoint"),
    death("retained.py evaluates_with_autograd", "does_not_fit", advice="Evaluate under"),
    death("retained.py saves_before_it_exits", "does_not_fit", advice="checkpointing"),
    death("retained.py has_too_much_state", "does_not_fit", advice="with less state"),
    death("with_jax.py holds_its_state_twice", "does_not_fit", advice="donate_argnums"),
]


def check(case, account):
    """`account` is what `run --json` wrote."""
    processes = account["processes"]
    assert (account["exit_status"], len(processes)) == (case.status, case.processes)
    for process in processes[1:]:
        assert process["verdict"] in HEALTHY
    for process in processes[:1]:
        assert process["verdict"] in case.verdicts
        assert (process["out_of_memory"] or {}).get("cause") == case.cause
        assert case.card == "full" or process["peak_bytes"] > 0
        assert case.advice in (process["advice"] or "").partition(" Or: ")[0]
        if case.line:
            assert process["sites"], "no line is named"
            assert process["sites"][0]["source"].endswith(f"# leaks: {case.line}")
        elif process["verdict"] == "leak" and process["sites"]:  # only the tracer can have one
            assert "make_plan" in [frame["function"] for frame in process["sites"][0]["stack"]]
