#!/usr/bin/env bash
# Trains on every node of the job, and goes on after a time limit, a preemption, a stall or a lost node.
# With shardtune's environment active:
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
most_requeues=${SHARDTUNE_MOST_REQUEUES:-3}  # after a stall or a lost node
export SHARDTUNE_RESUME_BY_DEFAULT=1
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=3600  # after SIGTERM, SLURM decides how long a save may take, not the launcher
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# SIGUSR1 would kill the launcher, so the ranks are told through a file. They answer with the file `saved`.
SHARDTUNE_JOB_DIR=$(mktemp -d)
export SHARDTUNE_JOB_DIR
cancelled= fault=
trap 'rm -rf "$SHARDTUNE_JOB_DIR"' EXIT
trap 'touch "$SHARDTUNE_JOB_DIR/stop"' USR1
trap 'cancelled=1' TERM
export SHARDTUNE_STALL_SIGNAL=USR2  # a rank on any node sends it here, through SLURM
trap 'fault="a stall"' USR2

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
topology=$("$python" -m shardtune path launch/multi_node.yaml)
on_each_node=(srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES")
# SLURM repeats for a minute a signal that it could not give a lost node. Each start numbers its steps from 0 again, so
# every other one uses up a few numbers, or the signal for the last start's step would end this one's.
if ((${SLURM_RESTART_COUNT:-0} % 2)); then for _ in 1 2 3; do srun --nodes=1 --ntasks=1 true || true; done; fi
# One launcher on each node. The quotes keep $SLURM_NODEID for the node to expand, and the arguments as text.
# shellcheck disable=SC2016
"${on_each_node[@]}" --kill-on-bad-exit=1 \
    bash -c '((SLURM_NODEID)) || echo $$ >"$SHARDTUNE_JOB_DIR/launcher"
        exec "$0" -m accelerate.commands.launch --machine_rank "$SLURM_NODEID" "$@"' "$python" \
    --config_file "$topology" \
    --num_machines "$SLURM_JOB_NUM_NODES" --num_processes $((SLURM_JOB_NUM_NODES * ranks_per_node)) \
    --main_process_ip "${nodes%%$'\n'*}" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    "$@" &
step=$!

# srun waits for a node that is lost until SLURM marks it as down, minutes later. Its own end or that of the first
# node's launcher is therefore the time to ask whether all nodes still answer.
has_lost_a_node() { ! timeout -s KILL 40 "${on_each_node[@]}" --overlap true; }
seconds_since_launcher=0
while [[ -z $fault ]] && kill -0 "$step" 2>/dev/null; do
    sleep 1 &
    wait $! || true  # a trap ends it early
    if [[ -s $SHARDTUNE_JOB_DIR/launcher ]] && ! kill -0 "$(<"$SHARDTUNE_JOB_DIR/launcher")" 2>/dev/null; then
        if ((++seconds_since_launcher % 60 == 5)) && has_lost_a_node; then fault="the loss of a node"; fi
    fi
done
status=1
[[ -n $fault ]] || { wait "$step" && status=0 || status=$?; }
[[ ! -e $SHARDTUNE_JOB_DIR/saved ]] || status=75  # stopped, and not finished

# A job that saved on the warning, or was preempted, comes back. So does, a few times, one that stalled or lost a node.
# One that crashed or was cancelled never does.
patiently() { "$@" || { sleep 10 && "$@"; } || { sleep 30 && "$@"; }; }  # a busy controller may time out
requeue() { echo "Requeueing job $SLURM_JOB_ID$1." && patiently scontrol requeue "$SLURM_JOB_ID"; }
faults=$SLURM_SUBMIT_DIR/.shardtune-$SLURM_JOB_ID.faults  # a line for each
if [[ $status != 0 && -z $cancelled ]]; then
    read -r state preempted < <(patiently squeue --noheader --jobs "$SLURM_JOB_ID" --Format State,PreemptTime)
    [[ $state == RUNNING ]] || exit "$status"
    if [[ -e $SHARDTUNE_JOB_DIR/saved || $preempted =~ [0-9] ]]; then
        requeue ""
        exit "$status"
    fi
    if [[ -z $fault ]] && has_lost_a_node; then fault="the loss of a node"; fi
    if [[ -n $fault && -z $cancelled ]]; then
        count=$(echo "$fault" >>"$faults" && wc -l <"$faults") || count=$((${SLURM_RESTART_COUNT:-0} + 1))
        if ((count <= most_requeues)); then
            requeue " after $fault ($count of at most $most_requeues times)"
            exit "$status"
        fi
        echo "Job $SLURM_JOB_ID ends after $fault, since it has been requeued $most_requeues times for such faults."
    fi
fi
[[ -n $cancelled ]] || rm -f "$faults"
exit "$status"
