"""A long run of updates and mishaps under generation load, on a real server at TP 2."""
