# The paper's model and batch sizes on one 24 GB card. Give it dataset=NAME, or data.path.
# The optimizer runs on the host, which needs 64 GB. With less, or for speed, train adapters instead:
# model.lora.rank=16 train.offload_optimizer=false.
# `--dry-run` estimates that it fits. It has not been run at this scale.
extends: vrec.yaml
name: paper-one-24gb
train: {workers: 1, zero_stage: 2, offload_optimizer: true, activation_checkpointing: true}
