"""A stand-in for the kubelet's pod-resources socket, and what stand-in plugins share with it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from gpumem_exporter.sources.kubernetes.pod_resources import TYPES

GPU = "nvidia.com/gpu"


@contextmanager
def grpc_server(socket, services):
    """`services`: handlers by method, by service."""
    server = grpc.server(ThreadPoolExecutor(8))
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    )
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()


def container(*ids, name="main", resource=GPU, claims=(), driver="gpu.nvidia.com"):
    """`claims`: pairs of a claim and its device."""
    return {
        "name": name,
        "devices": [{"resource": resource, "ids": [each]} for each in ids],
        "claims": [{"name": c, "devices": [{"driver": driver, "name": d}]} for c, d in claims],
    }


class Kubelet:
    def __init__(self, socket):
        self.socket = socket
        self.pods = []
        self.offered = []  # None for a kubelet that lacks the call
        self.refusal = self.raw_list = None
        self.calls = 0
        self.answering = threading.Event()
        self.answering.set()

    def add(self, name, *containers):
        self.pods.append({"name": name, "namespace": "ml", "containers": containers})

    def offer(self, *ids, resource=GPU):
        self.offered.append({"resource": resource, "ids": ids})

    @contextmanager
    def running(self):
        methods = {"List": self._list, "GetAllocatableResources": self._offer}
        handlers = {name: grpc.unary_unary_rpc_method_handler(it) for name, it in methods.items()}
        with grpc_server(self.socket, {"v1.PodResourcesLister": handlers}):
            try:
                yield self
            finally:
                self.answering.set()

    def _list(self, _, context):
        self.calls += 1
        self.answering.wait()
        if self.refusal:
            context.abort(grpc.StatusCode[self.refusal], "rejected by rate limit")
        return self.raw_list or TYPES["Pods"](pods=self.pods).SerializeToString()

    def _offer(self, _, context):
        if self.offered is None:
            context.abort(grpc.StatusCode.UNKNOWN, "GetAllocatableResources disabled")
        return TYPES["Offer"](devices=self.offered).SerializeToString()
