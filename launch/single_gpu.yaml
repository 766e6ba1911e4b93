# One process on one GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
use_cpu: false
gpu_ids: all  # with this, a run that cannot use the GPUs is refused, and does not fall back to the CPU
deepspeed_config:
  quiet: true  # the launcher's --quiet: it adds no traceback of its own to a rank's error
