"""Runs tasks inline, on threads, in processes or on Ray. Knows nothing of datasets."""
