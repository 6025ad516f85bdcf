# GRU4Rec with its original sampled loss and its usual sizes. Give it dataset=NAME, or data.path.
method: gru4rec
name: paper-gru4rec
model: {width: 64, hidden: 128, layers: 1, dropout: 0.3}
loss: {kind: sampled}
schedule: {epochs: 200, patience: 10, learning_rate: 1e-3, batch_size: 256, weight_decay: 0}
