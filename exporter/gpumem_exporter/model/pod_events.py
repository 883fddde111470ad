"""What is told to a pod's owner as a Kubernetes Event."""

from typing import NamedTuple


class PodEvent(NamedTuple):
    namespace: str
    pod: str
    reason: str  # the name of its alert
    identity: str  # with the above, the same for as long as it is the same news
    message: str
