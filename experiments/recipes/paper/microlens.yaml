# The paper's settings on MicroLens, whose best depth of reasoning is 6. It has not been run at this scale.
extends: vrec.yaml
name: paper-microlens
dataset: microlens
model:
  reasoning_steps: 6
