# The paper's model and batch sizes on one 80 GB card. Give it dataset=NAME, or data.path.
# `--dry-run` estimates that it fits. It has not been run at this scale.
extends: vrec.yaml
name: paper-one-80gb
train: {workers: 1, zero_stage: 1}
