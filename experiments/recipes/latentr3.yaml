# LatentR3 with the backbone and warm-up of the vrec recipe, and as many updates. Give it dataset=NAME, or data.path.
method: latentr3
model:
  backbone: scratch
  reasoning_steps: 4
