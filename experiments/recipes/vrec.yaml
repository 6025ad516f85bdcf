# VRec with a small backbone trained from scratch, sized for a CPU. Give it dataset=NAME, or data.path.
# model.backbone=NAME takes a pretrained model instead, with the prompt and schedules that suit one.
method: vrec
model:
  backbone: scratch
  reasoning_steps: 4
