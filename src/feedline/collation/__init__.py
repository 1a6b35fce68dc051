"""Turns a list of samples into a batch."""
