# A learned ranker over counts and title words. Give it dataset=NAME, or data.path.
method: evidence
