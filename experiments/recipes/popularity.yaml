# The items chosen most often in training. Give it dataset=NAME, or data.path.
method: popularity
