# SASRec with its original sampled loss and its usual sizes. Give it dataset=NAME, or data.path.
method: sasrec
name: paper-sasrec
model: {width: 50, layers: 2, heads: 1, dropout: 0.5}
loss: {kind: sampled, negatives: 1}
schedule: {epochs: 200, patience: 10, learning_rate: 1e-3, batch_size: 128, weight_decay: 0}
