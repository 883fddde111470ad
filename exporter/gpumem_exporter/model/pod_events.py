"""What is told to a pod's owner as a Kubernetes Event."""

from typing import NamedTuple


class PodEvent(NamedTuple):
    namespace: str
    pod: str
    reason: str  # the name of its alert
    identity: str  # an Event is a repeat if this and the fields above are the same
    message: str
