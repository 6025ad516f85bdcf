"""`vrec study`: many runs as one, by a grid or a search, on Ray Tune."""
