#!/usr/bin/env bash
# Run inside a fresh network namespace. Makes a second one, joins the two by a veth pair, and
# starts a torchrun node in each. Arguments: the Python interpreter, and then torchrun's.
# LINK_RATE, such as 1gbit, limits each way of that link. Inside a node, ranks use loopback.
set -euo pipefail

node() {
    local number=$1 python=$2
    ip link set lo up
    ip address add "10.77.0.$((1 + number))/24" dev "node$number"
    ip link set "node$number" up
    [[ -z ${LINK_RATE:-} ]] ||
        tc qdisc add dev "node$number" root tbf rate "$LINK_RATE" burst 1mb latency 100ms
    GLOO_SOCKET_IFNAME="node$number" "$python" -m torch.distributed.run --nnodes 2 \
        --node-rank "$number" --master-addr 10.77.0.1 --master-port 29500 "${@:3}"
}

if [[ ${FIRST_NODE:-} ]]; then
    ip link add node1 type veth peer name node0 netns "$FIRST_NODE"
    node 1 "$@"
else
    FIRST_NODE=$$ unshare --net bash "$0" "$@" &
    until ip link show node0 >/dev/null 2>&1; do
        kill -0 $!
        sleep 0.1
    done
    node 0 "$@"
    wait $!
fi
