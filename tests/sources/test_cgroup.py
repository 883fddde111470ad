import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumem_exporter.sources.batch import find_job
from gpumem_exporter.sources.host.cgroup import Placement, parse_cgroup

ID = "ab" * 32
SLUID = "s5K1KKYAYG5D00"
container_ids = st.binary(min_size=32, max_size=32).map(bytes.hex)
POD_SHAPES = [
    "/kubepods/burstable/pod{uid}/{id}",
    "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{u_d}.slice/crio-{id}.scope",
    "/system.slice/containerd.service/kubepods-pod{u_d}.slice:cri-containerd:{id}",
    "/../../pod{uid}/{id}",
    "/../../../kubepods-pod{u_d}.slice/cri-containerd-{id}.scope/init.scope",
]
PIECES = ["/", ":", "\n", "0::", "..", "job_1", "step_0", "slurm", "pod", ID, ".scope", "uid_", "9"]


@given(st.uuids(), container_ids, st.sampled_from(POD_SHAPES), st.sampled_from(["0:", "4:memory"]))
def test_pods_are_found_under_any_driver(uid, container_id, shape, hierarchy):
    path = shape.format(uid=uid, u_d=str(uid).replace("-", "_"), id=container_id)
    found = parse_cgroup(f"9:misc:/\n{hierarchy}:{path}\n")
    assert (found.pod_uid, found.container_id, found.systemd_unit) == (str(uid), container_id, "")


@given(st.text() | st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
def test_any_text_parses_and_identifiers_come_from_it(text):
    found = parse_cgroup(text)
    assert all(part in text for part in (found.container_id, found.job_id, found.systemd_unit))


@given(st.lists(st.sampled_from(["slurm", "uid_0", "job_7", "step_0", "lsf", "job.7", "pbs", "7"])))
def test_a_user_cannot_name_a_group_into_a_job(names):
    own_tree = "0::/user.slice/user-1000.slice/user@1000.service/"
    assert parse_cgroup(own_tree + "/".join(names)).job_id == ""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"0::/system.slice/docker-{ID}.scope", {"container_id": ID, "runtime": "docker"}),
        (f"0::/user.slice/user-7.slice/libpod-{ID}.scope", {"runtime": "podman", "uid": 7}),
        ("0::/system.slice/triton.service", {"systemd_unit": "triton.service"}),
        ("7:freezer:/slurm_n1/uid_5/job_9/step_0\n0::/a.service", {"job_id": "9", "uid": 5}),
        (f"0::/../../slurmstepd.scope/{SLUID}/step_0/user", {"sluid": SLUID, "job_id": ""}),
        ("4:memory:/pbs_jobs.service/jobid/8.head", {"scheduler": "pbs", "job_id": "8.head"}),
        ("4:memory:/pbs_jobs.service/jobid/8.head.orphan", {"job_ended": True}),
        ("0::/pbs_jobs.service/jobs/9025.1/1", {"job_id": "9025"}),
        (f"0::/docker-{ID}.scope/user.slice/user-1000.slice", {"uid": None}),
        (f"0::/pod{'1' * 32}/{ID}/pod{'2' * 32}/{'c' * 64}", {"container_id": ID}),
        ("4:memory:/lsf/main/job.31[2].77.1700000000", {"scheduler": "lsf", "job_id": "31[2]"}),
    ],
)
def test_other_owners(text, expected):
    assert expected.items() <= parse_cgroup(text)._asdict().items()


def test_the_cgroup_outranks_a_forged_environment():
    place = Placement(scheduler="slurm", job_id="9")
    forged = find_job(place, "", {"SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "innocent"})
    assert (forged.job_id, forged.name, forged.verified) == ("9", "", True)
    assert find_job(Placement(), "", {"SLURM_JOB_ID": "1; rm -rf"}).job_id == ""


def test_a_heterogeneous_component_keeps_its_own_id_and_gets_the_name():
    variables = {"SLURM_JOB_ID": "8", "SLURM_JOB_ID_HET_GROUP_1": "9", "SLURM_JOB_NAME": "pair"}
    job = find_job(Placement(scheduler="slurm", job_id="9"), "", variables)
    assert (job.job_id, job.name) == ("9", "pair")


def test_lsf_array_tasks_have_their_own_id():
    assert find_job(Placement(), "", {"LSB_JOBID": "31", "LSB_JOBINDEX": "2"}).job_id == "31[2]"
    assert find_job(Placement(), "", {"LSB_JOBID": "31", "LSB_JOBINDEX": "0"}).job_id == "31"
