"""The code that runs inside the user's program. startup/gpumem_probe.py loads it.

It needs Python 3.9 and the standard library, and touches a framework only after the program has
imported it. Every import stands at the top of its module: a later one could find a module of the
program's, or hold the import lock during a fork.

Live bytes are those in the program's tensors. Reserved bytes are those that a pool has taken from
the driver, live or cached. A site is a line of the user's code that allocated live bytes. A
retainer is the path from a variable to memory that it keeps alive; walker.py finds retainers.
"""
