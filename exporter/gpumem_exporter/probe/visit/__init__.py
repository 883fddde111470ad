"""What `inspect` runs inside a process: the probe, for as long as `inspect` lives.

knock.py runs first, and opens the mailbox. mailbox.py fills that with loader.py and the probe's
sources. The loader then starts visit.py. Those three need Python 3.9 and the standard library.
"""
