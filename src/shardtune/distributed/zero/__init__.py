"""ZeRO stages 1 to 3. This is the one package that knows DeepSpeed, and it is imported only when a run shards.

DeepSpeed always runs in its fp32 mode with an accumulation of 1. Its bf16 and fp16 modes would round the trained
weights and sum their gradients in half precision, differently for each stage and number of ranks; and the loop marks
the last micro-batch of a step itself, so their number may change from step to step.
"""
