#!/usr/bin/env bash
# A fit as a job array: each task fits its share of the inputs, and the last one to finish merges their models.
# The shards keep their sums whenever those fit in memory, so the merge is exact; otherwise it states its bound.
# LIST is a file with one input on each line. The arguments after MODEL go to `gpu-pca fit`.
#
#   sbatch --array=0-15 --gpus-per-task=1 --cpus-per-task=8 --mem=50G \
#       scripts/slurm/job-array.sbatch LIST MODEL.npz -k 256
#
# Submit it from a shell in which gpu-pca runs, in a folder that every node can see.
# If a task fails, there is no merge. Remove the cause, and run `scontrol requeue JOB_TASK`.
#
#SBATCH --job-name=gpu-pca
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -u

refuse() {
    echo "$1" >&2
    exit 2
}

(($# >= 2)) && [[ -f $1 && $2 != -* ]] || refuse "Give a file that lists the inputs, then the model to write, then flags."
list=$1 model=$2
shift 2
count=${SLURM_ARRAY_TASK_COUNT:-0}
((count > 0 && SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 == count)) ||
    refuse "Submit this with a range that has no gaps, such as --array=0-15."
task=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))

mapfile -t lines < <(sed $'1s/^\xef\xbb\xbf//; s/\r$//; /^[[:space:]]*$/d' "$list")
((${#lines[@]} >= count)) || refuse "$list names ${#lines[@]} inputs, too few for $count tasks. Submit a smaller array."
first=$((task * ${#lines[@]} / count)) next=$(((task + 1) * ${#lines[@]} / count))

# USR1 warns of the time limit. After TERM, Slurm itself requeues a job that was pre-empted, and not one that was cancelled.
step= ended= warned=
trap 'warned=yes; kill -USR1 $step 2>/dev/null' USR1
trap 'ended=yes; kill -TERM $step 2>/dev/null' TERM

run() {
    local status=75
    if [[ ! $warned && ! $ended ]]; then
        gpu-pca "$@" &
        step=$!
        # A signal ends a wait, though the fit is still saving.
        while kill -0 $step 2>/dev/null; do wait $step; done
        wait $step && return
        status=$?
    fi
    [[ $warned && ! $ended ]] && scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    exit $status
}

# A requeued task keeps its numbers, and so finds its checkpoint.
folder=gpu-pca-$SLURM_ARRAY_JOB_ID.shards
mkdir -p "$folder"
inputs=("${lines[@]:first:next-first}")
# The choice is kept, since a checkpoint holds only for the same options.
if [[ ! -d $folder/$task.checkpoint ]]; then
    rm -f "$folder/$task.sums"
    gpu-pca fit "$@" --keep-sums --dry-run -- "${inputs[@]}" >/dev/null 2>&1 && touch "$folder/$task.sums"
fi
sums=
[[ -f $folder/$task.sums ]] && sums=--keep-sums
run fit "$@" $sums --checkpoint "$folder/$task.checkpoint" -o "$folder/$task.npz" -- "${inputs[@]}"

# A model appears whole or not at all. If two tasks both find them all, they write the same result.
shards=("$folder"/*.npz)
if ((${#shards[@]} == count)); then
    sums=--no-keep-sums
    for flag in "$@"; do [[ $flag == --keep-sums ]] && sums=$flag; done
    run merge "${shards[@]}" $sums -o "$model"
fi
