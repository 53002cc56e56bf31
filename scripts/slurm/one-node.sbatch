#!/usr/bin/env bash
# A fit on one node that survives pre-emption and its time limit. The script's arguments go to `gpu-pca fit`.
#
#   sbatch --gpus-per-node=4 --cpus-per-task=32 --mem=200G scripts/slurm/one-node.sbatch photos/ -k 50 -o model.npz
#
# Submit it from a shell in which gpu-pca runs, in a folder that every node can see.
#
#SBATCH --job-name=gpu-pca
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

gpus=${SLURM_GPUS_ON_NODE:-0}
((gpus > 1)) && set -- --workers "$gpus" "$@"

# A requeued job keeps its number, and so finds its checkpoint. A --checkpoint among the arguments wins.
gpu-pca fit --checkpoint "gpu-pca-$SLURM_JOB_ID.checkpoint" "$@" &
fit=$!

# USR1 warns of the time limit. After TERM, Slurm itself requeues a job that was pre-empted, and not one that was cancelled.
ended=
trap 'kill -USR1 $fit 2>/dev/null' USR1
trap 'ended=yes; kill -TERM $fit 2>/dev/null' TERM
# A signal ends a wait, though the fit is still saving.
while kill -0 $fit 2>/dev/null; do wait $fit; done
wait $fit
status=$?

[[ $status == 75 && ! $ended ]] && scontrol requeue "$SLURM_JOB_ID"
exit $status
