# After SFT the keeper says "Mind the wet steps" too often. These pairs prefer answers without it, and are model-written.
#   shardtune sft --config examples/lighthouse.yaml
#   shardtune dpo --config examples/lighthouse-dpo.yaml
#   shardtune generate out-dpo --prompt "Who are you?"
model_name_or_path: out
dataset_name: examples/lighthouse-pairs
num_processes: 2
per_device_train_batch_size: 3
num_train_epochs: 1
learning_rate: 3.0e-5
logging_steps: 1
eval_strategy: epoch
output_dir: out-dpo
