# One machine, one rank per GPU. Pass --num_processes to `accelerate launch` for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
use_cpu: false
gpu_ids: all  # with this, a run that cannot use the GPUs is refused, and does not fall back to the CPU
deepspeed_config:
  quiet: true  # the launcher's --quiet: it adds no traceback of its own to a rank's error
