# Run it on each node with --machine_rank, --main_process_ip, --num_machines and --num_processes (over all nodes).
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # the recipe's `precision` decides
