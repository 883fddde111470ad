"""A simulated node that stands in for the driver, the host and the cluster."""

# The names of scenario.INCIDENTS, repeated here so that the command line need not import it.
INCIDENTS = (
    "inference-leak",
    "illegal-access",
    "stopped-holder",
    "pool-plateau",
    "refit-ratchet",
    "dead-owner",
    "job-leftover",
    "unused-gpus",
    "empty-notebook",
    "stalled-job",
)
