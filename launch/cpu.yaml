# Two ranks on the CPU. Accelerate starts a single process for `use_cpu: true`, whatever num_processes says,
# so this file uses the DeepSpeed launcher and hides the GPUs instead.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
use_cpu: false
gpu_ids: "-1"
deepspeed_config:
  quiet: true  # the launcher's --quiet: it adds no traceback of its own to a rank's error
