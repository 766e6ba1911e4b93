# Teach a small vision-language model to describe the pictures that examples/shapes.py draws. See docs/images.md.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: out/shapes/train.jsonl
eval_dataset: out/shapes/test.jsonl
output_dir: out/shapes/run

image_max_pixels: 262144  # one tile of 512 x 512, which is 64 tokens
learning_rate: 5e-4
warmup_steps: 2
global_batch_size: 8
num_train_epochs: 2
logging_steps: 8
predict_with_generate: true
max_new_tokens: 12
