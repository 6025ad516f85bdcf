"""Scoring rankings, and telling a difference from noise."""
