# Figure 8. Only the last stage differs between trials.
# It runs at the paper's scale given dataset=NAME or data.path, or small with recipe=quickstart.
description: Accuracy by the weights of the verifier loss (β) and of monotonicity (γ).
recipe: paper/vrec
grid:
  loss.beta: [0, 0.3, 0.5, 0.7, 1]
  loss.gamma: [0, 0.1, 0.3, 0.5, 0.7, 1]
