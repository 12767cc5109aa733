# One node. Change the count with --num_processes. Without GPUs, the same file starts CPU processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # the recipe's `precision` decides
