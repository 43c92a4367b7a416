# A file as `accelerate config` writes it, for accelerate's form of the command:
#   shardtune launch --config_file examples/accelerate-fsdp.yaml sft.py --config examples/lighthouse.yaml
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_sharding_strategy: SHARD_GRAD_OP
  fsdp_state_dict_type: FULL_STATE_DICT
mixed_precision: bf16
num_machines: 1
num_processes: 2
