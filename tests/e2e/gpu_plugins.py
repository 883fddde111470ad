"""A device plugin and a DRA driver that speak to the sandbox's real kubelet, and give no device."""

import json
import os
import threading
from contextlib import contextmanager
from pathlib import Path

import grpc

from gpumem_exporter.sources.kubernetes.pod_resources import message_types
from tests.e2e.kubernetes_node import kubectl
from tests.support.kubelet import GPU, grpc_server
from tests.support.tools import eventually

KUBELET = Path("/var/lib/kubelet")  # the sandbox has a /var/lib of its own
DRIVER = "gpu.nvidia.com"
_TYPES = message_types(
    {
        "Empty": {},
        "Register": {1: "string version", 2: "string endpoint", 3: "string resource"},
        "Device": {1: "string id", 2: "string health"},
        "Devices": {1: "repeated Device devices"},
        "Allocate": {1: "repeated Empty containers"},
        "Info": {1: "string type", 2: "string name", 3: "string socket", 4: "repeated string apis"},
        "Claim": {1: "string namespace", 2: "string uid", 3: "string name"},
        "Claims": {1: "repeated Claim claims"},
        "ClaimedDevice": {2: "string pool", 3: "string device"},
        "Prepared": {1: "repeated ClaimedDevice devices"},
        "Entry": {1: "string key", 2: "Prepared value"},
        "PreparedClaims": {1: "repeated Entry claims"},
    }
)


def _encode(kind, **fields):
    return _TYPES[kind](**fields).SerializeToString()


def _answer(function):
    return grpc.unary_unary_rpc_method_handler(lambda request, _: function(request))


@contextmanager
def device_plugin(ids, resource=GPU):
    assert os.environ.get("SANDBOX")
    stopped = threading.Event()

    def list_and_watch(*_):
        yield _encode("Devices", devices=[{"id": each, "health": "Healthy"} for each in ids])
        stopped.wait()

    def allocate(request):
        return _encode("Allocate", containers=[{} for _ in _decode("Allocate", request).containers])

    def offered():
        node = json.loads(kubectl("get", "node", "node1", "-ojson"))
        return int(node["status"]["allocatable"].get(resource, 0))

    methods = {
        "GetDevicePluginOptions": _answer(lambda _: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": _answer(allocate),
    }
    folder, options = KUBELET / "device-plugins", [("grpc.default_authority", "localhost")]
    with (
        grpc_server(folder / "standin.sock", {"v1beta1.DevicePlugin": methods}),
        grpc.insecure_channel(f"unix:{folder}/kubelet.sock", options) as channel,
    ):
        try:
            hello = _encode(
                "Register", version="v1beta1", endpoint="standin.sock", resource=resource
            )
            channel.unary_unary("/v1beta1.Registration/Register")(hello, timeout=60)
            eventually(lambda: offered() == len(ids), timeout=120, interval=1)
            yield
        finally:
            stopped.set()


def _decode(kind, request):
    return _TYPES[kind].FromString(request)


@contextmanager
def dra_driver(names):
    assert os.environ.get("SANDBOX")
    socket = KUBELET / "plugins_registry/standin.sock"
    registered = threading.Event()

    def prepare(request):
        prepared = []
        for claim in _decode("Claims", request).claims:
            found = kubectl("-n", claim.namespace, "get", "resourceclaim", claim.name, "-ojson")
            results = json.loads(found)["status"]["allocation"]["devices"]["results"]
            devices = [{"pool": each["pool"], "device": each["device"]} for each in results]
            prepared.append({"key": claim.uid, "value": {"devices": devices}})
        return _encode("PreparedClaims", claims=prepared)

    def unprepare(request):
        claims = _decode("Claims", request).claims
        return _encode("PreparedClaims", claims=[{"key": c.uid, "value": {}} for c in claims])

    info = _encode("Info", type="DRAPlugin", name=DRIVER, socket=str(socket), apis=["v1.DRAPlugin"])
    services = {
        "pluginregistration.Registration": {
            "GetInfo": _answer(lambda _: info),
            "NotifyRegistrationStatus": _answer(lambda _: registered.set() or b""),
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": _answer(prepare),
            "NodeUnprepareResources": _answer(unprepare),
        },
    }
    pool = {"name": "node1", "generation": 1, "resourceSliceCount": 1}
    offer = {"driver": DRIVER, "nodeName": "node1", "pool": pool}
    offer["devices"] = [{"name": name} for name in names]
    with grpc_server(socket, services):
        assert registered.wait(120)
        for kind, spec in (("DeviceClass", {}), ("ResourceSlice", offer)):
            kubectl("apply", "-f-", manifest=dra_object(kind, DRIVER, spec))
        yield


def dra_object(kind, name, spec):
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    }
