#!/usr/bin/env bash
# Runs a command with Muster daemons of your own, one on each node of a Slurm allocation. Needs no root.
#
#   sbatch -N 4 -n 32 muster.sbatch srun ./program
#
# It works as a line of your own batch script too, and under salloc. `muster` must be on the PATH, at the same place
# on each node. Each allocation has its own key, ports and sockets. For several steps, give it a script as the command.
# The exit code is the command's.
#
# The daemons are a step named `muster`, which overlaps the others and ignores the options that lay out your tasks. They
# read their variables, such as MUSTER_TRANSPORT, and log only warnings unless MUSTER_LOG says otherwise. The key travels
# through srun's input and never touches a shared disk. After scancel, folders with dead sockets may stay in /tmp.
set -euo pipefail

fail() {
    echo "muster.sbatch: $*" >&2
    exit 1
}

# serve MUSTER: one node's task. It reads the key, starts the daemon, reports its address, and stops it when the
# input ends. So neither the key nor the news needs a shared file system.
serve() {
    local key host
    folder=${MUSTER_SOCKET%/*} daemon=''
    trap 'kill "$daemon" 2>/dev/null || true; rm -rf "$folder"; wait; echo ended' EXIT
    mkdir -m 700 "$folder"
    read -r key
    (umask 077 && echo "$key" >"$folder/key")

    # A node may have many networks. The one that its name is on is known to join the nodes.
    host=$(getent ahosts "$SLURMD_NODENAME" | awk '$1 !~ /^(127\.|::1$|fe80)/ && !found++ { print $1 }') || true
    [[ $host != *:* ]] || host=[$host]
    MUSTER_LOG=${MUSTER_LOG:-warn} "$1" daemon --config "${MUSTER_CONFIG:-/dev/null}" --key-file "$folder/key" \
        --listen "${MUSTER_LISTEN:-${host:-0.0.0.0}:0}" --drain-timeout 0s </dev/null >&2 &
    daemon=$!
    until [[ -S $MUSTER_SOCKET ]]; do
        kill -0 "$daemon" 2>/dev/null || exit 1
        sleep 0.05
    done
    rm "$folder/key"
    echo "ready $SLURM_NODEID $("$1" status --json | grep -om1 '"address": *"[^"]*' | cut -d'"' -f4)"
    while read -r; do :; done
}

(($#)) || fail "usage: sbatch [OPTION...] muster.sbatch COMMAND..., such as: srun ./program"
[[ ${SLURM_JOB_ID:-} ]] || fail "this is no Slurm allocation: run it with sbatch or salloc"
[[ -z ${SLURM_HET_SIZE:-} ]] || fail "a heterogeneous allocation needs the system's daemons"
muster=$(command -v muster) || fail "muster is not on the PATH"
nodes=$SLURM_JOB_NUM_NODES

scratch=$(mktemp -d /tmp/muster-"$SLURM_JOB_ID"-XXXXXXXXXX)
trap 'rm -rf "$scratch"' EXIT
"$muster" keygen "$scratch/key" >/dev/null
key=$(<"$scratch/key")
rm -r "$scratch"
# The ranks need these variables even after `sbatch --export=NONE`. SRUN_EXPORT_ENV overrides SLURM_EXPORT_ENV.
export MUSTER_SOCKET=$scratch/muster.sock SLURM_EXPORT_ENV=ALL
case ${SRUN_EXPORT_ENV:-NONE} in
[Aa][Ll][Ll] | [Aa][Ll][Ll],*) ;;
[Nn][Oo][Nn][Ee] | [Nn][Ii][Ll]) unset SRUN_EXPORT_ENV ;;
*) SRUN_EXPORT_ENV+=,MUSTER_SOCKET,MUSTER_RENDEZVOUS ;;
esac

# The daemons may use all of the allocation's processors, and withhold none from other steps.
coproc daemons {
    # srun takes these for options, which are meant for the ranks and contradict one task on each node.
    unset SLURM_NTASKS_PER_{GPU,TRES,CORE,SOCKET} SLURM_{GPUS,TRES}_PER_TASK SLURM_{CPUS,MEM}_PER_GPU \
        SLURM_{GPU,TRES}_BIND SLURM_{DISTRIBUTION,DIST_PLANESIZE,EXACT,EXCLUSIVE} SRUN_{OUTPUT,ERROR}
    # These daemons are not the service that the caller may be.
    unset NOTIFY_SOCKET
    exec srun --export=ALL --job-name=muster --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 --overlap \
        --whole --cpu-bind=none --mpi=none --kill-on-bad-exit=0 --wait=0 --no-kill --input=all --quiet \
        bash -euo pipefail -c "$(declare -f serve); serve \"\$1\"" muster-daemon "$(realpath "$muster")"
}
step=$! input=${daemons[1]}
exec {reports}<&"${daemons[0]}"
trap 'exec {input}>&-; wait "$step" || true' EXIT
echo "$key" >&"$input"

for ((ready = 0; ready < nodes;)); do
    read -r -t 600 -u "$reports" report || report=ended
    [[ $report != *ended ]] || fail "a daemon did not start"
    # A site's task prolog may print too.
    [[ $report =~ ready\ ([0-9]+)\ (.+)$ ]] || continue
    ready=$((ready + 1))
    if ((BASH_REMATCH[1] == 0)); then export MUSTER_RENDEZVOUS=${BASH_REMATCH[2]}; fi
done

"$@" {input}>&- {reports}<&-
