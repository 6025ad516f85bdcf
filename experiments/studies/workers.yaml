# Throughput by the number of workers.
# It runs at the paper's scale given dataset=NAME or data.path, or small with recipe=quickstart.
description: Training speed by the number of workers. The global batch, and so the update, stays the same.
recipe: paper/vrec
set:
  train.threads: 1
  joint.epochs: 1
grid:
  train.workers: [1, 2, 4, 8]
# Timing needs the machines to itself, and a training of its own.
concurrency: 1
unshared: [joint]
show: [joint/rows_per_second]
