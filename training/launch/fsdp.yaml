# The GPUs share out the trained weights, their gradients and Adam's state. Pass --num_processes for another number.
# The training scripts choose what to shard, so further fsdp_config keys have no effect.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_machines: 1
num_processes: 8
use_cpu: false
