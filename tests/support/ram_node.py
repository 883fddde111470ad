"""The real tracker on a scripted node, whose cgroup files and pods' manifests a test writes."""

import shutil

from gpumem_exporter.commands.demo.processes import TRAINING, SimulatedProcess, in_pod
from gpumem_exporter.config import KubernetesConfig
from gpumem_exporter.sources.host.cgroup import parse_cgroup
from gpumem_exporter.sources.host.limits import CgroupLimits
from gpumem_exporter.sources.kubernetes.pod_watch import PodWatcher
from tests.support import pod_api
from tests.support.scripted import Script, ScriptedNode

MIB, GIB = 2**20, 2**30
POD = in_pod(TRAINING, "ml", "train")
CONTAINER_ID = parse_cgroup(POD.cgroup).container_id


def trainer(identity=POD, **fields):
    process = SimulatedProcess(501, "python", identity, 0, gpus=(5,), program="train.py")
    usual = {"gpu_mib": lambda age: 3000, "host_mib": lambda age: 2000}
    return process._replace(**usual | fields)


class RamNode(ScriptedNode):
    def __init__(self, folder, *processes):
        self._folder, self.node_kills, self.reads = folder, 0, 0
        self._watcher = PodWatcher(KubernetesConfig())
        super().__init__(Script(processes))

    def _start(self):
        tracker, limits = super()._start(), CgroupLimits(self._folder)

        def use(path):
            self.reads += 1
            return limits.use(path)

        host = tracker._host
        host.memory_limits, host.cgroup_use = CgroupLimits(self._folder).read, use
        host.oom_kills = lambda path: limits.oom_kills(path) if path else self.node_kills
        tracker._oom_exits._pods = self._watcher
        return tracker

    def write(self, path, held=2 * GIB, cache=0, shared=0, kills=0, limit=48 * GIB):
        """`path` is like Placement.memory_cgroup, which says whether it is of v1 or v2."""
        (folder := self._folder / path).mkdir(parents=True, exist_ok=True)
        files = {"max": limit, "current": held + cache, "events": f"oom 9\noom_kill {kills}\n"}
        files["stat"] = f"shmem {shared}\nactive_file {cache // 2}\nslab_reclaimable {cache // 2}\n"
        if path.startswith("memory/"):
            files = {"limit_in_bytes": limit, "usage_in_bytes": held + cache}
            files["oom_control"] = f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n"
            files["stat"] = f"total_shmem {shared}\ntotal_inactive_file {cache}\n"
        for name, text in files.items():
            (folder / f"memory.{name}").write_text(str(text))

    def remove(self, path):
        shutil.rmtree(self._folder / path)

    def report(self, exit_code, reason="Error", event="MODIFIED", **metadata):
        """Let the kubelet say how POD's container ended."""
        url = f"containerd://{CONTAINER_ID}"
        ended = {"terminated": {"containerID": url, "exitCode": exit_code, "reason": reason}}
        statuses = [{"name": "main", "containerID": url, "state": ended}]
        pod = pod_api.running_pod("train", status={"containerStatuses": statuses}, **metadata)
        self._watcher._apply({"type": event, "object": pod})
