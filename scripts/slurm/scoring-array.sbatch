#!/usr/bin/env bash
# Scoring as a job array: each task writes the outputs of its share of the files. The arguments go to `gpu-pca transform`.
#
#   sbatch --array=0-15 --cpus-per-task=8 --mem=16G scripts/slurm/scoring-array.sbatch model.npz shards/ -o scores/
#
# Submit it from a shell in which gpu-pca runs, in a folder that every node can see.
# After a failure, or when there are new shards, submit it again: it does only what is missing or out of date.
#
#SBATCH --job-name=gpu-pca
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

count=${SLURM_ARRAY_TASK_COUNT:-0}
if ! ((count > 0 && SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 == count)); then
    echo "Submit this with a range that has no gaps, such as --array=0-15." >&2
    exit 2
fi

gpu-pca transform --share "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN + 1))/$count" "$@" &
step=$!

# USR1 warns of the time limit. After TERM, Slurm itself requeues a job that was pre-empted, and not one that was cancelled.
ended= warned=
trap 'warned=yes; kill -USR1 $step 2>/dev/null' USR1
trap 'ended=yes; kill -TERM $step 2>/dev/null' TERM
# A signal ends a wait, though the command is still clearing up.
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

[[ $status != 0 && $warned && ! $ended ]] && scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
exit $status
