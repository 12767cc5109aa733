# ZeRO stage 1 on one node, or on several with the flags named in multi-node.yaml.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 1
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 8
rdzv_backend: static
same_network: true
mixed_precision: "no"  # the recipe's `precision` decides
