# The paper's settings for 8 GPUs. Give it dataset=NAME, or data.path.
# Schedules and the length penalty, on which the paper is silent, are those of the authors' code.
# docs/baselines.md lists the departures. It has not been run at this scale.
method: vrec
name: paper
model:
  backbone: Qwen/Qwen2.5-1.5B
  reasoning_steps: 4
  softmax: vocabulary
verifier:
  aspects: [{source: title, classes: 25}, {source: collaborative, classes: 25}]
decoding: {length_penalty: 1}
warmup: {epochs: 3, batch_size: 128, learning_rate: 3e-4, chain_rows: false, select: loss}
rl: {epochs: 1, batch_size: 32, learning_rate: 1e-4}  # the paper starts from LatentR3
pretrain: {epochs: 20, batch_size: 128, learning_rate: 1e-4, patience: 1}  # as in the multi-GPU script
joint: {epochs: 3, batch_size: 128, learning_rate: 5e-5, chain_rows: false, select: loss}
train:
  workers: 8
  device: cuda
  precision: bf16
  zero_stage: 2
