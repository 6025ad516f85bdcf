# The most accurate recipe that two CPU cores can run. It is an extension, and not the VRec of the paper.
# Give it dataset=NAME, or data.path. `evidence` is the same without the language model.
extends: fusion
