# D3 on the paper's backbone, for 8 GPUs. Give it dataset=NAME, or data.path.
# It has not been run at this scale.
method: d3
name: paper-d3
model: {backbone: Qwen/Qwen2.5-1.5B, softmax: vocabulary}
warmup: {epochs: 3, batch_size: 128, learning_rate: 3e-4, chain_rows: false, select: loss}
joint: {epochs: 0}
train: {workers: 8, device: cuda, precision: bf16, zero_stage: 2}
