# Counts of which item followed which in training. Give it dataset=NAME, or data.path.
method: transitions
