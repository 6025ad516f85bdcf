# LatentR3 on the paper's backbone, for 8 GPUs. Give it dataset=NAME, or data.path.
# It has not been run at this scale.
method: latentr3
name: paper-latentr3
model: {backbone: Qwen/Qwen2.5-1.5B, reasoning_steps: 1, softmax: vocabulary}
decoding: {length_penalty: 1}
warmup: {epochs: 3, batch_size: 128, learning_rate: 3e-4, chain_rows: false, select: loss}
rl: {epochs: 1, batch_size: 32, learning_rate: 1e-4, ramp_steps: 200, paths: 8, noise: 1.5}
train: {workers: 8, device: cuda, precision: bf16, zero_stage: 2}
