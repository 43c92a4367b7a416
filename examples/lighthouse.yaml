# Teaches a small chat model to answer as a lighthouse keeper. The chats in lighthouse/ are model-written.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/lighthouse
assistant_only_loss: true
num_processes: 2
per_device_train_batch_size: 3
num_train_epochs: 3
learning_rate: 2.0e-4
warmup_steps: 2
logging_steps: 2
eval_strategy: epoch
output_dir: out
