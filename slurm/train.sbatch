#!/usr/bin/env bash
# Trains on every node of the job, and goes on after a time limit or a preemption. With shardtune's environment active:
#   sbatch -N 2 --gpus-per-node 8 --cpus-per-task 32 --time 4:00:00 slurm/train.sbatch train/sft.py --config run.yaml
#SBATCH --job-name=shardtune
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning before the time limit. These seconds must cover a step and a checkpoint.
#SBATCH --signal=B:USR1@300
set -euo pipefail

python=${SHARDTUNE_PYTHON:-python}
ranks_per_node=${SHARDTUNE_RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
export SHARDTUNE_RESUME_BY_DEFAULT=1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=3600  # after SIGTERM, SLURM decides how long a save may take, not the launcher
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# SIGUSR1 would kill the launcher, so the ranks are told through a file. They answer with the file `saved`.
SHARDTUNE_JOB_DIR=$(mktemp -d)
export SHARDTUNE_JOB_DIR
cancelled=
trap 'rm -rf "$SHARDTUNE_JOB_DIR"' EXIT
trap 'touch "$SHARDTUNE_JOB_DIR/stop"' USR1
trap 'cancelled=1' TERM

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
topology=$("$python" -m shardtune path launch/multi_node.yaml)
# One launcher on each node. The quotes keep $SLURM_NODEID for the node to expand, and the arguments as text.
# shellcheck disable=SC2016
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --kill-on-bad-exit=1 \
    bash -c 'exec "$0" -m accelerate.commands.launch --machine_rank "$SLURM_NODEID" "$@"' "$python" \
    --config_file "$topology" \
    --num_machines "$SLURM_JOB_NUM_NODES" --num_processes $((SLURM_JOB_NUM_NODES * ranks_per_node)) \
    --main_process_ip "${nodes%%$'\n'*}" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    "$@" &
step=$!

while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done  # each trap ends a wait early
status=0
wait "$step" || status=$?
[[ ! -e $SHARDTUNE_JOB_DIR/saved ]] || status=75  # stopped, and not finished

# A job that saved on the warning, or was preempted, comes back. One that crashed or was cancelled never does.
patiently() { "$@" || { sleep 10 && "$@"; } || { sleep 30 && "$@"; }; }  # a busy controller may time out
if [[ $status != 0 && -z $cancelled ]]; then
    read -r state preempted < <(patiently squeue --noheader --jobs "$SLURM_JOB_ID" --Format State,PreemptTime)
    if [[ $state == RUNNING && (-e $SHARDTUNE_JOB_DIR/saved || $preempted =~ [0-9]) ]]; then
        echo "Requeueing job $SLURM_JOB_ID."
        patiently scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
