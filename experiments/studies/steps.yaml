# Figures 3b, 6 and 11.
# It runs at the paper's scale given dataset=NAME or data.path, or small with recipe=quickstart.
description: Accuracy and homogeneity of thoughts by the number of reasoning steps.
recipe: paper/vrec
seeds: [0, 1, 2]
set:
  evaluation.thoughts: true
variants:
  With verifiers: {}
  Without verifiers: {verifier.aspects: []}
grid:
  model.reasoning_steps: [0, 1, 2, 4, 6, 8, 10]
show: [thoughts/homogeneity/last_step]
