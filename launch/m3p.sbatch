#!/bin/bash
# Runs training, evaluation or the doctor with one task for each GPU, on one node or many.
# With the environment that has m3p activated:
#
#   sbatch --partition gpu --account lab --time 24:00:00 \
#          --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --mem 128G \
#          m3p.sbatch pretrain experiment=paper data.root=DATA run_dir=RUN
#
# Five minutes before the time limit SLURM sends SIGUSR1; training then saves and requeues itself.
#
# M3P_SETUP names a shell file to source first, as for modules. M3P_WRAPPER is a command to run m3p in, such as
# "apptainer exec --nv m3p.sif". docs/cluster.md has examples.
#
#SBATCH --job-name=m3p
#SBATCH --requeue
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
set -euo pipefail

if (($# == 0)); then
    echo "Give an m3p command: sbatch [OPTIONS] m3p.sbatch pretrain KEY=VALUE..." >&2
    exit 2
fi

if [[ -n ${M3P_SETUP:-} ]]; then
    set +u  # module and conda read unset variables
    source "$M3P_SETUP"
    set -u
fi
read -ra wrapper <<<"${M3P_WRAPPER:-}"

# For one task of an array, SLURM_JOB_ID means the whole array.
job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi
is_running() { [[ $(squeue --noheader --format=%T --jobs="$job") == RUNNING ]]; }

# This script runs on the node that rank 0 gets. The other nodes reach it by SLURM's address for it, but perhaps not
# by its host name.
MASTER_ADDR=${MASTER_ADDR:-$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')}
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# From SLURM 22.05, srun does not inherit --cpus-per-task. Without that option, the tasks get all the job's cores.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
# A container has no scontrol, so there m3p asks for a requeue by making this file.
if ((${#wrapper[@]})); then
    export M3P_REQUEUE_FLAG=$PWD/.m3p-requeue-$job
    rm -f "$M3P_REQUEUE_FLAG"
fi

# srun answers SIGTERM by killing the tasks before they can save, and some clusters send it to every descendant of
# this script. So srun runs detached, and its process id and then its exit status come back through a pipe.
exec 4>&1
exec 3< <(setsid --fork bash -c 'srun --kill-on-bad-exit=1 "$@" >&4 & echo $!; wait $!; echo $?' \
    m3p "${wrapper[@]}" m3p "$@")
read -r step <&3

# For signals that reach only this script. srun passes SIGUSR1 on to the tasks.
warn_tasks() { kill -USR1 "$step" 2>/dev/null || true; }
trap warn_tasks USR1
# When SLURM is ending the job, it signals the tasks itself, and they must not requeue. The script stays while they save.
trap 'if is_running; then warn_tasks; fi' TERM

until read -r status <&3; do
    (($? > 128)) || exit 1  # anything but a trapped signal
done

if [[ -e ${M3P_REQUEUE_FLAG:-} ]]; then
    rm "$M3P_REQUEUE_FLAG"
    trap '' TERM  # a successful requeue makes SLURM signal the job
    if is_running; then
        echo "Requeueing SLURM job $job."
        scontrol requeue "$job" || echo "The job was not requeued. The checkpoint is safe; submit it again." >&2
    fi
fi
exit "$status"
