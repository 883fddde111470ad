"""Gives the node's state folder to the exporter's user. It runs as root, with CHOWN alone.

The kubelet creates the folder owned by root, and the exporter's user depends on the chart's values.
"""

import os
import sys

folder, uid = os.environ["STATE_DIRECTORY"], int(sys.argv[1])
try:
    os.chown(folder, 0, -1)  # without more capabilities, even root enters only its own folders
    os.chmod(folder, 0o700)
    for entry in os.scandir(folder):
        # Skip symbolic and hard links, which could lead to someone else's file.
        if entry.is_file(follow_symlinks=False) and entry.stat().st_nlink == 1:
            os.lchown(entry, uid, -1)
    os.chown(folder, uid, -1)
except OSError as error:
    # An exporter without history is better than none, and it reports what it can't save.
    print(f"can't give the state folder to uid {uid}: {error}")
