"""The findings: all that one node can know to be wrong, decided once for every view and alert.

`follow.Findings` adds to each snapshot what takes a memory of earlier ones, such as how long a GPU
has been unused. The rest are functions of a snapshot alone. The alert rules only apply the
operator's thresholds, and compare a job's nodes.
"""
