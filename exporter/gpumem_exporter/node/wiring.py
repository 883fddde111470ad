"""Wires the real node's sources to a tracker."""

import os
import socket
import time
from argparse import Namespace
from contextlib import ExitStack

import msgspec

from gpumem_exporter.config import Config, OrphansConfig
from gpumem_exporter.model.errors import UsageError
from gpumem_exporter.model.snapshot import Location, Snapshot
from gpumem_exporter.sources.host.accounts import Accounts, file_lookup, system_lookup
from gpumem_exporter.sources.host.procfs import Procfs
from gpumem_exporter.sources.kubernetes.pod_watch import PodWatcher
from gpumem_exporter.sources.nvml.client import ANSWER_SECONDS, WorkerDriver

from .tracker import Tracker

_SECOND_LOOK_SECONDS = 0.05


class Node:
    """This machine's driver, /proc and pods, joined in a tracker. Close it after use."""

    def __init__(
        self, options: Namespace, config: Config, answer_seconds: float = ANSWER_SECONDS
    ) -> None:
        if options.path_passwd and not options.path_passwd.is_file():
            raise UsageError(f"--path.passwd: {options.path_passwd} is not a file")
        lookup = file_lookup(options.path_passwd) if options.path_passwd else system_lookup
        self.driver = WorkerDriver(config.driver, answer_seconds)
        self.pods = PodWatcher(config.kubernetes)
        self._host, self._accounts = Procfs(cgroupfs=options.path_cgroupfs), Accounts(lookup)
        self.tracker = Tracker(self.driver, self._host, self._accounts, self.pods, config)
        self.wants_allocations = options.allocations or config.allocations.enabled
        self._config, self._cleanup = config, ExitStack()
        # The chart sets this to NAMESPACE/NAME.
        namespace, _, pod = os.environ.get("GPUMEM_EXPORTER_POD", "").partition("/")
        name = self.pods.node_name or socket.gethostname()
        self.tracker.location = Location(name, namespace, pod)

    def follow_allocations(self, patience: float) -> None:
        """Start to follow the schedulers' allocations. Start `pods` first."""
        from gpumem_exporter.sources.kubernetes.kubelet import KubeletAllocations
        from gpumem_exporter.sources.slurm.allocations import SlurmAllocations

        config = self._config.allocations
        slurm = SlurmAllocations(config, self._host, self.tracker.slurm_steps, self._accounts)
        kubelet = KubeletAllocations(config.kubelet_socket, self.pods)
        self._cleanup.callback(kubelet.stop)
        kubelet.start(patience)
        self.tracker.allocations.sources = [slurm, kubelet]

    def close(self, patience: float = 1.0) -> None:
        self._cleanup.close()
        self.pods.stop()
        self.driver.close(patience)

    def look_twice(self) -> Snapshot:
        """Return the second of two snapshots. One can't tell a dead owner from an ongoing exit."""
        first = self.tracker.snapshot()
        if first.failure:
            return first
        time.sleep(_SECOND_LOOK_SECONDS)
        return self.tracker.snapshot()


def without_grace(config: Config) -> Config:
    """Return the config with no grace time for orphans, which a one-off command can't wait for."""
    return msgspec.structs.replace(config, orphans=OrphansConfig(grace_seconds=0))
