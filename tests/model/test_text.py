"""Messages are made safe to serve."""

import pytest

from gpumem_exporter.model.text import without_folders


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "can't write /a/my secret/state.json (Input/output error)",
            "can't write state.json (Input/output error)",
        ),
        ("can't write secret/state.json, so", "can't write state.json, so"),
        (
            "denied: '/run/secret'; there is no ~/secret/slurm.conf",
            "denied: '...'; there is no slurm.conf",
        ),
        ("https://me:secret@api:6443/secret: refused", "https://api:6443: refused"),
        (
            "reading /proc/7 blocks; open /dev/nvidiactl",
            "reading /proc/7 blocks; open /dev/nvidiactl",
        ),
    ],
)
def test_a_message_loses_its_folders_and_passwords(message, shown):
    assert without_folders(message) == shown
