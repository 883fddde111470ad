"""The state file's format. Both fixtures were saved by the simulated node of earlier versions.

state-0.2.0.json has every kind of holder and a gap in sampling. state-1.json predates `gaps`.
"""

import base64
import json
import zlib
from pathlib import Path

import msgspec
import pytest

from gpumem_exporter.node import state

RELEASED = Path(__file__).with_name("state-0.2.0.json").read_bytes()


def decode(text):
    return state.decode(text, "simulated", 60)


def edited(edit):
    content = json.loads(RELEASED)
    edit(content)
    return json.dumps(content).encode()


def unpacked(text):
    """Return a file's content with its histories inflated, since zlib builds compress unalike."""

    def inflate(packed):
        return zlib.decompress(base64.b64decode(packed))

    content = json.loads(text)
    return content | {
        "holders": [(kind, key, inflate(packed)) for kind, key, packed in content["holders"]],
        "free_ram": {name: inflate(packed) for name, packed in content["free_ram"].items()},
    }


def test_a_released_file_is_restored_and_saved_again_without_loss():
    released = unpacked(RELEASED)
    assert all(released.values())
    assert any(released["gaps"])
    saved_again = state.encode(decode(RELEASED), "simulated")
    content = unpacked(saved_again)
    for before, after in zip(released.pop("holders"), content["holders"], strict=True):
        (kind, key, history), (new_kind, new_key, new_history) = before, after
        # Loading judges each history, and appends the growth that it finds.
        assert (new_kind, new_key, new_history[: len(history)]) == (kind, key, history)
    for before, after in zip(released.pop("deaths"), content["deaths"], strict=True):
        assert before.items() <= after.items()
    assert {key: content[key] for key in released} == released
    assert decode(saved_again).deaths == decode(RELEASED).deaths


def test_a_released_file_restores_the_findings():
    detectors = decode(RELEASED).holders.detectors
    leak = detectors["fast pool", ("GPU-simulated-0", 11011, 2598000)].finding()
    assert (leak.trend, round(leak.bytes_per_second)) == ("growing", 3110775)
    assert detectors["gpu", ("GPU-simulated-5", 55001, 2588700)].finding().trend == "levelled_off"


def test_a_file_without_gaps_opens_whole():
    saved = decode(Path(__file__).with_name("state-1.json").read_bytes())
    leak = saved.holders.detectors["gpu", ("GPU-simulated-0", 11011, 2598000)].finding()
    assert leak.bytes_per_second == pytest.approx(151 * 2**20 / 60, rel=0.05)
    assert state.FirstLabels(11011, 2598000, "uvicorn", "", "") in saved.names
    assert len(saved.holders.free_ram) == 2
    assert {death.owner.pid for death in saved.deaths if death.cause == "leak"} == {11001, 11002}


def test_a_field_added_to_the_state_is_saved_and_defaults_in_older_files(monkeypatch):
    class Extended(state.State, frozen=True):
        orphans: tuple[tuple[int, float], ...] = ()

    monkeypatch.setattr(state, "State", Extended)
    older = decode(RELEASED)
    assert older.orphans == ()
    newer = msgspec.structs.replace(older, orphans=((7, 1.5),))
    assert decode(state.encode(newer, "simulated")).orphans == ((7, 1.5),)


def test_process_titles_in_saved_exits_lose_their_arguments():
    def with_titles(content):
        death = content["deaths"][0]
        death["owner"]["command"] = "srv -k hunter2"
        death["why"] = "It asked for more, but api -k hunter3 of demo-serving (PID 7) held 1 GiB."

    death = decode(edited(with_titles)).deaths[0]
    assert death.owner.command == "srv"
    assert "but api of demo-serving" in death.why


@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content.update(names=[["one", 2, "", "", ""]]),
        lambda content: content.update(holders=[["gpu", [], ""]]),
        lambda content: content.update(free_ram={"node": "not base64"}),
        lambda content: content.update(deaths=[3]),
        lambda content: content["deaths"][0].update(used_bytes="much"),
        lambda content: content["deaths"][0].pop("card"),
        lambda content: content.pop("boot_id"),
    ],
)
def test_a_value_of_the_wrong_shape_makes_the_file_corrupt(edit):
    with pytest.raises(state.UnusableStateError) as raised:
        decode(edited(edit))
    assert raised.value.reason == "corrupt"
