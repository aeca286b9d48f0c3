#!/bin/sh
# Creates a cluster with one replica per primary from the servers at HOST:PORT..., unless they
# already form a cluster, and waits until every node reports cluster_state:ok.
set -eu

reports() { redis-cli -h "${1%:*}" -p "${1##*:}" CLUSTER INFO | tr -d '\r' | grep -qx "$2"; }

if reports "$1" cluster_known_nodes:1; then
	redis-cli --cluster create "$@" --cluster-replicas 1 --cluster-yes
fi

seconds=0
for node; do
	until reports "$node" cluster_state:ok; do
		if [ $((seconds += 1)) -gt 60 ]; then
			echo "$node is not part of a working cluster; 'docker compose down --volumes' starts afresh" >&2
			exit 1
		fi
		sleep 1
	done
done
