"""A model of how a network plugin reads a NetworkPolicy. The sandbox's plugin enforces none."""

PROMETHEUS = {"app.kubernetes.io/name": "prometheus"}


def _selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert {each["operator"] for each in expressions} <= {"In"}
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )


def admits(policy, namespace, labels):
    """Whether a pod with these labels, in this namespace, may connect."""
    (rule,) = policy["spec"]["ingress"]
    name = "kubernetes.io/metadata.name"
    own_namespace = {"matchLabels": {name: policy["metadata"]["namespace"]}}
    return not rule["from"] or any(
        _selects(peer.get("namespaceSelector", own_namespace), {name: namespace})
        and _selects(peer.get("podSelector", {}), labels)
        for peer in rule["from"]
    )
