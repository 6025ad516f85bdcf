# SETRec on the paper's backbone, for 8 GPUs. Give it dataset=NAME, or data.path.
# It has not been run at this scale.
method: setrec
name: paper-setrec
model: {backbone: Qwen/Qwen2.5-1.5B, lora: {rank: 0}}  # the paper tunes all weights; SETRec's own code uses rank 8
sets: {semantic_tokens: 6, alpha: 0.5, beta: 0.1}
schedule: {epochs: 20, batch_size: 512, learning_rate: 3e-4}
train: {workers: 8, device: cuda, precision: bf16, zero_stage: 2}
