"""A study's report: one self-contained page, with its tables also as CSV and LaTeX."""
