#!/usr/bin/env bash
# A real SLURM cluster of two nodes, with its files in the folder $1. Run it as the first process of new namespaces:
#   unshare -nmupf --mount-proc --kill-child bash slurm_cluster.sh FOLDER
# The daemons listen on every address, so they get a network that is linked to nothing.
set -euo pipefail
here=$1
cd "$here"
mkdir -p state munge spool/node1 spool/node2

printf '127.0.0.1 localhost\n10.77.0.10 head\n10.77.0.1 node1\n10.77.0.2 node2\n' >hosts
mount --bind hosts /etc/hosts
hostname head
ip link set lo up
ip link add bridge0 type bridge
ip address add 10.77.0.10/24 dev bridge0
ip link set bridge0 up

head -c 128 /dev/urandom >munge/key
chmod 600 munge/key
munged --force --key-file="$here/munge/key" --socket="$here/munge/socket" --pid-file="$here/munge/pid" \
    --log-file="$here/munge/log" --seed-file="$here/munge/seed"

echo CgroupPlugin=cgroup/v1 >cgroup.conf
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/munge
# A requeued job waits for its old credential to expire.
AuthInfo=socket=$here/munge/socket,cred_expire=5
StateSaveLocation=$here/state
SlurmdSpoolDir=$here/spool/%n
SlurmctldPidFile=$here/slurmctld.pid
SlurmdPidFile=$here/%n.pid
SlurmctldLogFile=$here/slurmctld.log
SlurmdLogFile=$here/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MinJobAge=3600
NodeName=node[1-2] CPUs=1
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2
CONF
export SLURM_CONF=$here/slurm.conf

slurmctld -D >/dev/null 2>&1 &
for number in 1 2; do
    touch "net$number"
    unshare --net="net$number" true
    ip link add "link$number" type veth peer name eth0 netns "$here/net$number"
    ip link set "link$number" master bridge0 up
    # `ip netns exec` would hide the cgroups from slurmd.
    nsenter --net="net$number" unshare --uts bash -ec "hostname node$number; ip link set lo up
        ip address add 10.77.0.$number/24 dev eth0; ip link set eth0 up; exec slurmd -D -N node$number" >/dev/null 2>&1 &
done
touch started
while true; do sleep 3600 & wait $!; done  # as process 1, this shell also reaps orphans
