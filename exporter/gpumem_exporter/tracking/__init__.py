"""Following the sources over time, to make snapshots of the node."""
