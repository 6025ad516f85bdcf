# TIGER on the paper's backbone, for 8 GPUs. Give it dataset=NAME, or data.path.
# It has not been run at this scale.
method: tiger
name: paper-tiger
model: {backbone: Qwen/Qwen2.5-1.5B}
quantiser: {levels: 3, codes: 256, latent: 32}
generation: {epochs: 20, batch_size: 256, learning_rate: 3e-4, patience: 2, chain_rows: false}
train: {workers: 8, device: cuda, precision: bf16, zero_stage: 2}
