# The same lesson as an adapter of a few megabytes, with a TensorBoard log:
#   shardtune sft --config examples/lighthouse-lora.yaml
#   shardtune generate adapter --prompt "Who are you?"
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/lighthouse
assistant_only_loss: true
use_peft: true
lora_target_modules: all-linear
num_processes: 2
per_device_train_batch_size: 3
num_train_epochs: 3
learning_rate: 1.0e-3
logging_steps: 2
report_to: tensorboard
output_dir: adapter
