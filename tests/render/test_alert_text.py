"""What a notification leads with."""

import pytest

from gpumem_exporter.model.snapshot import OTHER_PID, Leak, Owner, Tenant
from gpumem_exporter.render.alert_text import leak_subject, process_subject

CONTAINER_ID = "0123456789abcdef" * 4


@pytest.mark.parametrize(
    ("owner", "subject"),
    [
        (Owner(7, user="ann"), "User ann: train.py (PID 7, container 0123456789ab)"),
        (Owner(7, user="1000", namespace="ml", pod="p"), "Pod ml/p: train.py (PID 7)"),
        (Owner(OTHER_PID), "train.py (PID other, container 0123456789ab)"),
    ],
)
def test_a_process_follows_its_owner_and_has_its_container_outside_a_pod(owner, subject):
    assert process_subject(owner, "train.py", CONTAINER_ID) == subject


@pytest.mark.parametrize(
    ("kind", "what"),
    [
        ("gpu", "train.py (PID 7) is leaking"),
        ("host", "train.py (PID 7) is leaking host RAM"),
        ("workers", "workers are piling up"),
        ("cgroup", "its processes are leaking host RAM"),
    ],
)
def test_a_leak_names_a_process_only_if_one_process_leaks(kind, what):
    tenant = Tenant(Owner(7, user="ann", job_id="77"), "train.py", "", 1)
    assert leak_subject(Leak(kind, None, tenant, 1, 60)) == f"Job 77 of ann: {what}"
