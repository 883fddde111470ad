# shellcheck shell=bash
# Sourced first by a script, this runs that script again as PID 1 of throw-away mount, network, PID,
# UTS, IPC and cgroup namespaces. All that it starts dies with it, and only loopback is reachable.
# It needs root and a cgroup v1 or hybrid host. $SANDBOX is its state folder, with logs in log/.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

if [ -z "${SANDBOX:-}" ]; then
  [ -d /sys/fs/cgroup/memory ] || { echo "the sandbox needs a cgroup v1 or hybrid host" >&2; exit 2; }
  state=$(mktemp -d -t gpumem-e2e.XXXXXX); chmod 755 "$state"
  groups=()
  clean_up() {
    if [ -n "${child:-}" ]; then kill -KILL "$child" 2>/dev/null || true; wait "$child" 2>/dev/null || true; fi
    for group in "${groups[@]}"; do
      for _ in $(seq 50); do find "$group" -depth -type d -exec rmdir {} + 2>/dev/null && break; sleep .2; done
      [ ! -d "$group" ] || echo "left behind: $group" >&2
    done
    if [ "${status:-1}" = 0 ]; then rm -rf "$state"; else echo "logs: $state/log" >&2; fi
  }
  trap clean_up EXIT; trap 'exit 143' INT TERM
  while IFS=: read -r _ controller path; do  # beneath our own groups, so that their limits still apply
    controller=${controller#name=}; parent=/sys/fs/cgroup/${controller:-unified}${path%/}
    group=$parent/gpumem-e2e.$$; mkdir "$group"; groups+=("$group")
    if [ "$controller" = cpuset ]; then
      for file in cpus mems; do cat "$parent/cpuset.$file" >"$group/cpuset.$file"; done
    fi
  done </proc/self/cgroup
  ( for group in "${groups[@]}"; do echo $BASHPID >"$group/cgroup.procs"; done
    SANDBOX=$state exec unshare --mount --net --pid --uts --ipc --cgroup --fork --kill-child --mount-proc \
      setsid bash "$0" "$@" ) <&0 &
  child=$!; status=0; wait $child || status=$?; child=; exit $status
fi

[ $$ = 1 ] || { echo "not PID 1 of a sandbox: refusing" >&2; exit 2; }
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
hostname node1; ip link set lo up
umount -R /sys; mount -t sysfs -o ro sysfs /sys  # our private copy, without the machine's cgroup tree
mount -t tmpfs tmpfs /sys/fs/cgroup
while IFS=: read -r _ controller _; do           # these mounts show our own subtree only
  folder=${controller#name=}; folder=/sys/fs/cgroup/${folder:-unified}; mkdir "$folder"
  case $controller in
    '') mount -t cgroup2 cgroup2 "$folder";;
    name=*) mount -t cgroup -o "none,$controller" cgroup "$folder";;
    *) mount -t cgroup -o "$controller" cgroup "$folder";;
  esac
done </proc/self/cgroup
mount --bind /proc/sys /proc/sys; mount -o remount,bind,ro /proc/sys
mount -t tmpfs -o mode=755 tmpfs /run
mkdir "$SANDBOX"/{var-lib,var-log,log}
mount --bind "$SANDBOX/var-lib" /var/lib; mount --bind "$SANDBOX/var-log" /var/log

wait_for() {  # SECONDS COMMAND...
  local end=$((SECONDS + $1)); shift
  until "$@" >/dev/null 2>&1; do
    [ $SECONDS -lt $end ] || { echo "timed out: $*" >&2; return 1; }
    sleep .2
  done
}
