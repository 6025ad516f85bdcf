# Table 3.
# It runs at the paper's scale given dataset=NAME or data.path, or small with recipe=quickstart.
description: Time to rank one row, with and without verifiers.
recipe: paper/vrec
variants:
  Without verifiers: {verifier.aspects: []}
  With verifiers: {}
grid:
  model.reasoning_steps: [1, 2, 4, 6, 8, 10]
# Timing needs the machines to itself, and an evaluation of its own.
concurrency: 1
unshared: [evaluate_test]
show: [test/milliseconds_per_row]
