#!/usr/bin/env bash
# Runs MPICH's mpiexec, the first argument, across two hosts: these network, host name and mount
# namespaces, which must be new, and others joined to them by a virtual cable. Prints the bytes that crossed.
set -euo pipefail

if [[ -n ${FAR_HOST:-} ]]; then
    # mpiexec calls this in the place of ssh, with -x, a host and a command.
    exec nsenter --target "$FAR_HOST" --net --uts --mount --wd="$PWD" sh -c "${*:3}"
fi

unshare --net --uts --mount sleep infinity >/dev/null 2>&1 &
export FAR_HOST=$!
trap 'kill $FAR_HOST' EXIT
until [[ $(cat "/proc/$FAR_HOST/comm") == sleep ]]; do sleep 0.01; done
ip link add cable type veth peer name cable netns "$FAR_HOST"
plug='ip link set lo up && ip address add $0/24 dev cable && ip link set cable up && hostname $0'
# UCX lists the network's devices in /sys.
plug+=' && mount --types sysfs sysfs /sys'
sh -c "$plug" 192.0.2.1
nsenter --target "$FAR_HOST" --net --uts --mount sh -c "$plug" 192.0.2.2
until ip link show cable | grep --quiet "state UP" &&
    nsenter --target "$FAR_HOST" --net ip link show cable | grep --quiet "state UP"; do sleep 0.05; done

UCX_TLS=tcp,self UCX_NET_DEVICES=cable "$1" -launcher ssh -launcher-exec "$0" -hosts 192.0.2.1,192.0.2.2 "${@:2}"
awk '/cable/ { print $2 }' /proc/net/dev
