# Caser with a full softmax. Give it dataset=NAME, or data.path.
method: caser
