# Figure 7.
# It runs at the paper's scale given dataset=NAME or data.path, or small with recipe=quickstart.
description: Accuracy by the width and depth of MLP verifiers.
recipe: paper/vrec
grid:
  verifier.width: [256, 512, 1024, 1536, 2048, 4096]
  verifier.depth: [2, 3, 4, 5]
