# SETRec with a small backbone trained from scratch, sized for a CPU. Give it dataset=NAME, or data.path.
method: setrec
model:
  backbone: scratch
train:
  micro_batch_size: 512  # each pass encodes the whole catalogue
