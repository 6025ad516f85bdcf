# Caser with its original sampled loss and its usual sizes. Give it dataset=NAME, or data.path.
method: caser
name: paper-caser
model: {width: 50, window: 5, horizontal_filters: 16, vertical_filters: 4, dropout: 0.5}
loss: {kind: sampled, negatives: 3}
schedule: {epochs: 200, patience: 10, learning_rate: 1e-3, batch_size: 512, weight_decay: 1e-6}
