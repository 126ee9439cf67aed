#!/usr/bin/env bash
# Run inside a fresh network namespace. Makes a second one, joins the two by a veth pair, and
# starts a torchrun node in each. Arguments: the Python interpreter, and the script to train.
set -euo pipefail
python=$1 script=$2

node() {
    ip link set lo up
    ip address add "10.77.0.$((1 + $1))/24" dev "node$1"
    ip link set "node$1" up
    GLOO_SOCKET_IFNAME="node$1" "$python" -m torch.distributed.run --nnodes 2 --node-rank "$1" \
        --master-addr 10.77.0.1 --master-port 29500 "$script"
}

if [[ ${3:-} ]]; then
    ip link add node1 type veth peer name node0 netns "$3"
    node 1
else
    unshare --net bash "$0" "$python" "$script" $$ &
    until ip link show node0 >/dev/null 2>&1; do
        kill -0 $!
        sleep 0.1
    done
    node 0
    wait $!
fi
