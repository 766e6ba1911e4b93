# `make demo`: teach a small chat model to triage support tickets in a fixed form.
# The tickets and their labels are model-written. Paths are relative to the folder that the command runs in.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/tickets_train.jsonl
eval_dataset: examples/tickets_eval.jsonl
system: Triage the ticket.
output_dir: out/demo

use_dora: true
learning_rate: 2e-4
lorap_lr_ratio: 4
warmup_steps: 2
global_batch_size: 8
num_train_epochs: 5
logging_steps: 4
