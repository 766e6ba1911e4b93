# Run `accelerate launch` once on every machine, adding --machine_rank and --main_process_ip.
# num_processes counts the ranks of all machines together.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
deepspeed_config:
  deepspeed_multinode_launcher: standard  # the default, pdsh, needs SSH between the machines
  quiet: true  # the launcher's --quiet: it adds no traceback of its own to a rank's error
