"""The image and the chart on a real kubelet. Run through ../kubernetes.sh, after build-image."""

import json
import os
import re
import shutil
import signal
import ssl
import urllib.request

import bcrypt
import pytest
import yaml

from tests.e2e.chart import cluster, operator_model
from tests.e2e.chart.cluster import NAMESPACE, PATIENCE, RELEASE, kubectl, shell
from tests.e2e.chart.helm import CHART, example, render
from tests.e2e.gpu_plugins import device_plugin
from tests.support.standin import MIB, NOT_LOADED
from tests.support.tools import ROOT, eventually

DAC_READ_SEARCH, SYS_PTRACE, SYS_ADMIN = 1 << 2, 1 << 19, 1 << 21
LOADED = "state_loaded_info"


@pytest.fixture(scope="module")
def workload():
    cluster.prepare_node()
    cluster.prepare_api()
    return cluster.start_workload()


@pytest.fixture
def release(workload, driver):
    driver.charge(workload[1], 4096)
    release = cluster.Release(driver)
    yield release
    print(*(kubectl("describe", "pod", pod["metadata"]["name"]) for pod in release.pods()))
    release.uninstall()


def capabilities():
    return int(cluster.process_status(cluster.exporter_pid())["CapEff"][0], 16)


def test_a_workload_keeps_its_series_through_a_rollout(release, workload, driver, puppet, tmp_path):
    pod, pid = workload
    outside = puppet()
    driver.charge(outside.pid, 512, device=1)
    config = {"kubernetes": {"pod_labels": {"team": "team"}}}

    def tagged(name):
        return {"enabled": True, "relabelings": [{"targetLabel": "via", "replacement": name}]}

    values = {"config": config, "serviceMonitor": tagged("service")}
    release.install(values)
    plain = yaml.safe_load((ROOT / "deploy/prometheus/kubernetes.yaml").read_text())
    monitors = [
        render({"podMonitor": tagged("pod")}).one("PodMonitor"),
        json.loads(kubectl("get", "servicemonitor", RELEASE, "--output=json")),
    ]
    jobs = [*plain["scrape_configs"], *map(operator_model.scrape_config, monitors)]
    target = {"job": "gpumem-exporter", "instance": "node1", "node": "node1"}
    targets = [target, target | {"via": "pod"}, target | {"via": "service"}]
    owner = {
        "gpu": "0",
        "gpu_uuid": "GPU-standin-0",
        "pid": str(pid),
        "command": "sleep",
        "user": "4321",  # the node's account of that number is someone else
        "namespace": "research",
        "pod": pod,
        "container": "pytorch",
        "workload": "trainer",
        "team": "vision",
    }
    memory = f'gpumem_process_memory_used_bytes{{pid="{pid}"}}'

    with cluster.prometheus(tmp_path, jobs) as prometheus:

        def await_size(mib):
            query = f"{memory} == {mib * MIB}"
            eventually(lambda: len(prometheus.query(query)) == len(targets), PATIENCE, 1)

        def every_series_ever(selector):
            found = prometheus.api("series", **{"match[]": selector})
            labels = [{k: v for k, v in each.items() if k != "__name__"} for each in found]
            return sorted(labels, key=lambda each: each.get("via", ""))

        await_size(4096)
        old_address = release.address()
        release.install(values | {"config": config | {"orphans": {"grace_seconds": 60}}})
        assert release.address() != old_address
        driver.charge(pid, 5120)
        await_size(5120)

        assert every_series_ever(memory) == [each | owner for each in targets]
        growth = prometheus.query(f"max_over_time({memory}[1h]) - min_over_time({memory}[1h])")
        assert [value for _, value in growth] == [1024 * MIB] * len(targets)
        assert every_series_ever("up") == every_series_ever("gpumem_up") == targets
        podless = every_series_ever(f'gpumem_process_memory_used_bytes{{pid="{outside.pid}"}}')
        assert [each["user"] for each in podless] == ["root"] * len(targets)
        assert not {"namespace", "pod", "container"} & set().union(*podless)
        assert not [name for name in prometheus.api("labels") if name.startswith("exported_")]


def test_the_default_pod_is_locked_down_and_the_commands_in_the_notes_work(release, workload):
    notes = release.install()
    status = cluster.process_status(cluster.exporter_pid())
    assert status["Uid"] == ["65534"] * 4
    assert int(status["CapBnd"][0], 16) == 0
    assert (status["NoNewPrivs"], status["Seccomp"]) == (["1"], ["2"])
    assert os.statvfs(f"/proc/{cluster.exporter_pid()}/root/").f_flag & os.ST_RDONLY

    headroom = release.scrape().value("process_host_memory_headroom_bytes", pid=workload[1])
    assert 48 * MIB < headroom < 64 * MIB

    def permissions(account):
        who = f"--as=system:serviceaccount:{NAMESPACE}:{account}"
        return {
            " ".join(row.split()) for row in kubectl("auth", "can-i", "--list", who).split("\n")
        }

    assert permissions(RELEASE) - permissions("default") == {"pods [] [] [list watch]"}

    commands = [line.split() for line in notes.splitlines() if line.startswith("  ")]
    pods, test, who, _ = (shell(*command) for command in commands)
    assert release.pod()["metadata"]["name"] in pods
    assert "sees 2 device(s)" in test
    # The sandbox's network plugin enforces no NetworkPolicy.
    assert "WARN a pod with no special labels reached 1 of 1" in test
    assert workload[0] in who
    assert " 4321 " in who
    assert "confirmHolders: true" in notes

    os.kill(cluster.exporter_pid(), signal.SIGUSR1)
    release.until(lambda scrape: scrape.find("driver_failure_info", reason="released"))
    os.kill(cluster.exporter_pid(), signal.SIGUSR2)
    release.until(lambda scrape: scrape.value("up") == 1)
    assert release.restarts() == 0


def test_the_pod_runs_by_digest_as_a_given_user_and_account_with_no_root(release, workload):
    images = ["ctr", "--namespace=k8s.io", "images"]
    tagged = f"{cluster.IMAGE}:local"
    (digest,) = re.findall(r"sha256:\w+", shell(*images, "list", f"name=={tagged}"))
    shell(*images, "tag", "--force", tagged, f"{cluster.IMAGE}@{digest}")
    kubectl("create", "serviceaccount", "reviewed")
    account = {"create": False, "name": "reviewed", "automountServiceAccountToken": False}
    values = {
        "image": {"repository": cluster.IMAGE, "digest": digest, "pullPolicy": "Never"},
        "podSecurityContext": {"runAsNonRoot": True, "runAsUser": 1000, "runAsGroup": 2000},
        "serviceAccount": account,
    }
    release.install(values)
    assert "initContainers" not in release.pod()["spec"]
    status = cluster.process_status(cluster.exporter_pid())
    assert (status["Uid"], status["Gid"]) == (["1000"] * 4, ["2000"] * 4)
    release.until(lambda scrape: scrape.find("process_memory_used_bytes", pod=workload[0]))
    assert release.test()[0]


def test_allocations_need_root_and_no_capability(release, workload):
    with device_plugin(["GPU-standin-1"]):
        spec = {"tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0}
        image = {"name": "notebook", "image": "localhost/busybox:local", "imagePullPolicy": "Never"}
        spec["containers"] = [image | {"resources": {"limits": {"nvidia.com/gpu": 1}}}]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "notebook"}}
        kubectl("create", "--filename=-", stdin=json.dumps(pod | {"spec": spec}))
        try:
            assert "allocations: true" not in release.install({"allocations": True})
            scrape = release.until(lambda scrape: scrape.value("device_allocated", gpu=1))
            assert scrape.labels("device_allocation_info")["pod"] == "notebook"
            assert scrape.labels("process_outside_allocation")["pod"] == workload[0]
            assert (cluster.process_status(cluster.exporter_pid())["Uid"][0], capabilities()) == (
                "0",
                0,
            )
            assert release.test()[0]
            assert "notebook" in kubectl(
                "exec", f"daemonset/{RELEASE}", "--", "gpumem-exporter", "who"
            )
        finally:
            kubectl("delete", "pod", "notebook")


def test_the_history_survives_upgrades_to_root_and_back_and_a_kill(release, driver, puppet):
    trainer = puppet()
    trainer.do("rename(b'first-name')")
    driver.charge(trainer.pid, 512)

    def remembers():
        """Only the state file still has the name under which the process was first seen."""
        scrape = release.until(lambda each: each.owner(trainer.pid) and each.find(LOADED))
        assert scrape.value("source_success", source="state") == 1
        assert scrape.labels(LOADED) == {"result": "restored"}
        return scrape.owner(trainer.pid)["command"] == "first-name"

    release.install()
    release.until(lambda scrape: scrape.owner(trainer.pid))
    trainer.do("rename(b'second-name')")
    release.install({"mig": True})  # root that may not read other users' files
    assert remembers()
    release.install()
    assert remembers()
    os.kill(cluster.exporter_pid(), signal.SIGKILL)
    eventually(release.restarts, PATIENCE, 1)
    assert remembers()
    folder = os.stat(f"/run/gpumem-exporter/{NAMESPACE}/{RELEASE}")
    assert (folder.st_uid, folder.st_mode & 0o777) == (65534, 0o700)


def test_the_image_carries_the_rules_and_dashboards_and_saves_without_a_host_path(release):
    release.install({"hostState": ""})
    release.until(lambda scrape: scrape.value("source_success", source="state") == 1)
    written = kubectl("exec", f"daemonset/{RELEASE}", "--", "gpumem-exporter", "assets", "/dev/shm")
    files = [*ROOT.glob("alerts/*.rules.yaml"), *ROOT.glob("dashboards/*.json")]
    assert {f"/dev/shm/{file.relative_to(ROOT)}" for file in files} <= set(written.split())


def test_a_driver_fault_fails_helm_test_but_not_the_liveness_probe(release, driver):
    driver.fault("Init", "error", NOT_LOADED)
    release.install()
    passed, log = release.test()
    assert not passed
    assert "FAIL node1" in log
    assert "can't reach the driver: not_loaded" in log
    probe = release.pod()["spec"]["containers"][0]["livenessProbe"]["httpGet"]
    urllib.request.urlopen(f"http://{release.address()}{probe['path']}", timeout=20).close()
    driver.heal()
    assert release.test()[0]
    assert release.restarts() == 0


def test_the_exporter_recovers_when_the_library_comes_only_to_new_containers(
    workload, driver, library, tmp_path
):
    """As with NRI: a container keeps the folder that was there when it was created."""
    (folder := tmp_path / "toolkit").mkdir()
    driver.environment["LD_LIBRARY_PATH"] = str(folder)
    release = cluster.Release(driver)
    try:
        release.install({"restartWithoutLibrarySeconds": 10})
        release.until(lambda scrape: scrape.find("driver_failure_info", reason="no_library"))
        folder.rename(tmp_path / "before")
        shutil.copytree(library.parent, folder).chmod(0o755)
        release.until(lambda scrape: scrape.value("up"))
        eventually(release.restarts, PATIENCE, 1)  # the pod's status lags
    finally:
        release.uninstall()


def test_confirm_holders_finds_an_orphans_holder_by_its_open_files(
    release, driver, puppet, open_gpu
):
    owner = puppet()
    _, holder = owner.do(f"{open_gpu}, fork(os.setsid)")
    driver.charge(owner.pid, 2566)
    owner.kill()
    values = {"config": {"orphans": {"grace_seconds": 0}}}
    try:
        release.install(values)
        assert not any(release.scrape().holders(owner.pid) for _ in range(5))
        release.install(values | {"confirmHolders": True})
        assert capabilities() == SYS_PTRACE | DAC_READ_SEARCH
        scrape = release.until(lambda scrape: scrape.orphan_reason(owner.pid) == "owner_dead")
        assert scrape.holders(owner.pid) == {holder}
    finally:
        os.kill(holder, signal.SIGKILL)


def test_mig_gets_its_capability_and_helm_3_installs_on_the_host_network(release):
    release.install({"mig": True, "hostNetwork": True, "port": 19999}, version=3)
    assert capabilities() == SYS_ADMIN
    run = ["exec", f"daemonset/{RELEASE}", "--"]
    assert kubectl(*run, "printenv", "NVIDIA_MIG_MONITOR_DEVICES") == "all\n"
    assert "No exporter's history" not in kubectl(*run, "sh", "-c", "gpumem-exporter who 2>&1")
    assert release.test()[0]


@pytest.fixture(scope="module")
def secrets(workload, tmp_path_factory):
    """A folder for each Secret, with a file for each key."""
    folder = tmp_path_factory.mktemp("secrets")
    for name in ("server", "client", "login"):
        (folder / name).mkdir()

    def issue(stem, *options):
        files = ["-keyout", f"{stem}.key", "-out", f"{stem}.crt"]
        shell("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *files, *options)

    issue(folder / "ca", "-subj", "/CN=ca")
    for name in ("server", "client"):
        signed = ["-CA", folder / "ca.crt", "-CAkey", folder / "ca.key"]
        names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}.test"]
        issue(folder / name / "tls", *signed, *names)
    (folder / "server/ca.crt").write_text((folder / "ca.crt").read_text())
    (folder / "login/username").write_text("prometheus")
    (folder / "login/password").write_text("pass: wörd")
    for name in ("server", "client", "login"):
        kubectl("create", "secret", "generic", name, f"--from-file={folder / name}")
    return folder


@pytest.mark.parametrize("guard", ["password", "client certificate"])
def test_tls_admits_prometheus_and_nobody_else(release, secrets, guard, tmp_path):
    web = {"tls": {"secretName": "server", "serverName": "server.test"}}
    if guard == "password":
        hashed = bcrypt.hashpw((secrets / "login/password").read_bytes(), bcrypt.gensalt(4))
        web["basicAuth"] = {"users": {"prometheus": hashed.decode()}, "secretName": "login"}
    else:
        web["tls"]["clientSecretName"] = "client"
    release.install({"web": web, "podMonitor": {"enabled": True}})

    monitor = json.loads(kubectl("get", "podmonitor", RELEASE, "--output=json"))
    job = operator_model.scrape_config(monitor, lambda name, key: str(secrets / name / key))
    with cluster.prometheus(tmp_path, [job]) as prometheus:
        eventually(lambda: prometheus.query("gpumem_up == 1"), PATIENCE, 1)
    assert release.test()[0]

    trust = ssl.create_default_context(cafile=secrets / "ca.crt")
    trust.check_hostname = False
    refusal = "401" if guard == "password" else "(?i)certificate.required|EOF|reset|pipe"
    with pytest.raises(OSError, match=refusal):
        urllib.request.urlopen(f"https://{release.address()}/metrics", timeout=20, context=trust)
    assert "Traceback" not in kubectl("logs", f"daemonset/{RELEASE}")


def test_helm_test_fails_when_pod_security_refuses_the_exporter(release):
    label = ["label", "--overwrite", "namespace", NAMESPACE]
    kubectl(*label, "pod-security.kubernetes.io/enforce=restricted")
    try:
        release.install(ready=False)
        passed, log = release.test()
        assert not passed
        assert "no exporter pod" in log
        assert "hostPID=true" in kubectl("describe", "daemonset", RELEASE)
    finally:
        kubectl(*label, "pod-security.kubernetes.io/enforce=privileged")


@pytest.mark.parametrize("name", sorted(path.stem for path in CHART.glob("examples/*.yaml")))
def test_the_api_server_accepts_each_example(workload, name):
    manifests = render(example(name), "--skip-tests")
    stdin = yaml.safe_dump_all(manifests)
    output = kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", stdin=stdin)
    assert len(output.splitlines()) == len(manifests)


def test_rules_and_dashboards_fit_in_a_release(release):
    """Helm keeps the chart and its output in one Secret, which may hold 1 MiB."""
    release.install(example("kube-prometheus-stack"), ready=False)
    stored = kubectl("get", "configmaps", "--selector=grafana_dashboard=1", "--output=name")
    assert len(stored.split()) == len(list(ROOT.glob("dashboards/*.json")))


def test_the_manuals_line_inspects_a_locked_down_pod(workload):
    code = "import time\nkept = [bytes(2**26)]\nwhile True: time.sleep(86402)"
    container = {
        "name": "python",
        "image": f"{cluster.IMAGE}:local",
        "command": ["/usr/bin/python3", "-c", code],
        "securityContext": {
            "runAsUser": 4321,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    spec = {"containers": [container], "tolerations": [{"operator": "Exists"}]}
    metadata = {"name": "server", "namespace": "research"}
    cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    pod = ("--namespace=research", "pod/server")
    kubectl("wait", *pod, "--for=condition=Ready", f"--timeout={PATIENCE}s")
    pid = shell("pgrep", "--uid=4321", "--exact", "python3").strip()

    line = re.search(r"```sh\n(kubectl .*?)\n```", (ROOT / "docs/inspect.md").read_text(), re.S)[1]
    words = {"NODE": "node1", "IMAGE": f"{cluster.IMAGE}:local", "PID": pid}
    line = re.sub(r"\b(NODE|IMAGE|PID)\b", lambda word: words[word[0]], line)
    account = shell("sh", "-c", f"{line} --seconds=5 --timeout=60", stdin="")
    assert "kept, a list of 1 bytes objects (64 MiB)" in account
    assert kubectl("get", *pod, "--output=jsonpath={..restartCount}") == "0"
    kubectl("delete", *pod, "--now")
