# D3 with the backbone and updates of the vrec recipe. Give it dataset=NAME, or data.path.
method: d3
model:
  backbone: scratch
