#!/usr/bin/env bash
# host.sh COMMAND...: run COMMAND as root on a bare host of its own, free to mount and make cgroups.
. "$(dirname "$0")/sandbox.sh"
"$@" || exit  # not exec: PID 1 must stay to reap
