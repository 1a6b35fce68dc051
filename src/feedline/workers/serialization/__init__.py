"""Pickles jobs, tasks and results for workers that share no memory with the trainer."""
