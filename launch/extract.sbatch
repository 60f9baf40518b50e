#!/bin/bash
# Extracts regions as a job array, each task taking its share of the shards:
#
#   sbatch --partition gpu --account lab --time 4:00:00 --array 0-15 --gpus 1 --cpus-per-task 8 --mem 16G \
#          extract.sbatch IMAGES --out REGIONS
#
# The last task to finish writes the manifest. To resume, submit it again, with an array of any size.
#
# M3P_SETUP names a shell file to source first, as for modules. M3P_WRAPPER is a command to run m3p in, such as
# "apptainer exec --nv m3p.sif". docs/cluster.md has examples.
#
#SBATCH --job-name=m3p-extract
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first=${SLURM_ARRAY_TASK_MIN:-0}
parts=${SLURM_ARRAY_TASK_COUNT:-1}
if ((${SLURM_ARRAY_TASK_MAX:-0} - first + 1 != parts)); then
    echo "--array must be a range with no gaps, such as 0-15." >&2
    exit 2
fi

if [[ -n ${M3P_SETUP:-} ]]; then
    set +u  # module and conda read unset variables
    source "$M3P_SETUP"
    set -u
fi
read -ra wrapper <<<"${M3P_WRAPPER:-}"

exec "${wrapper[@]}" m3p extract "$@" --part $((${SLURM_ARRAY_TASK_ID:-0} - first)) --parts "$parts"
