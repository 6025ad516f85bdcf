# What the authors' code does, where it departs from the paper. Give it dataset=NAME, or data.path.
# It has not been run at this scale.
extends: vrec.yaml
name: released
preset: released
