#!/usr/bin/env bash
# A fit on several nodes, with one Dask worker for each Slurm task. The script's arguments go to `gpu-pca fit`.
#
#   INTERFACE=ib0 sbatch --nodes=16 --ntasks-per-node=4 --gpus-per-task=1 --cpus-per-task=8 --mem=200G \
#       scripts/slurm/many-nodes.sbatch embeddings/ -k 256 -o model.npz
#
# Submit it from a shell in which gpu-pca, dask and python run, in a folder that every node can see.
# INTERFACE names the network between the nodes. The cluster answers only to a key that is made for this run.
#
#SBATCH --job-name=gpu-pca
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

cpus=${SLURM_CPUS_PER_TASK:-1}
private=$PWD/gpu-pca-$SLURM_JOB_ID.cluster
scheduler=$private/scheduler.json
network=(--interface "${INTERFACE:?set it to the network between the nodes, such as ib0 or eth0}")
network+=(--protocol tls --scheduler-file "$scheduler" --no-dashboard --dashboard-address 127.0.0.1:0)
export DASK_LOGGING__DISTRIBUTED=warning

# USR1 warns of the time limit. After TERM, Slurm itself requeues a job that was pre-empted, and not one that was cancelled.
fit= ended= warned=
trap 'warned=yes; kill -USR1 $fit 2>/dev/null' USR1
trap 'ended=yes; kill -TERM $fit 2>/dev/null' TERM
trap 'kill $(jobs -p) 2>/dev/null; rm -rf "$private"' EXIT

ask() { # seconds, then a call on the cluster's client
    timeout "$1" python -c "import sys, distributed; distributed.Client(scheduler_file=sys.argv[1]).$2" "$scheduler"
}

# The folder is for the job's owner alone. That of a killed run would send the workers to a scheduler that has gone.
rm -rf "$private"
settings=$(python -m gpu_pca.runtime.cluster.security "$private") || exit 1
while IFS= read -r setting; do export "$setting"; done <<<"$settings"
dask scheduler "${network[@]}" --port 0 &
# Each task sees only its own GPU. The fit's plan bounds memory, so Dask's own limit is off.
srun --export=ALL --cpus-per-task="$cpus" --kill-on-bad-exit=0 \
    dask worker "${network[@]}" --nworkers 1 --nthreads "$cpus" --memory-limit 0 --death-timeout 120 &
workers=$!

# The plan shares each node's memory among the workers that it finds there, so all must have joined.
if ! ask 600 "wait_for_workers(${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES})"; then
    echo "The Dask workers did not all join. Check INTERFACE, and their messages above." >&2
    exit 1
fi

status=75
if [[ ! $warned && ! $ended ]]; then
    # A requeued job keeps its number, and so finds its checkpoint. A --checkpoint among the arguments wins.
    gpu-pca fit --scheduler "$scheduler" --checkpoint "gpu-pca-$SLURM_JOB_ID.checkpoint" "$@" &
    fit=$!
    # A signal ends a wait, though the fit is still saving.
    while kill -0 $fit 2>/dev/null; do wait $fit; done
    wait $fit
    status=$?
fi

if [[ ! $ended ]]; then
    # Workers that are asked to close remove their folders in TMPDIR.
    ask 20 "shutdown()" && timeout 20 tail --pid=$workers -f /dev/null
    [[ $status == 75 ]] && scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
