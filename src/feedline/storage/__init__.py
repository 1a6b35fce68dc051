"""Paths and URLs, ranged reads with retries, and the cache."""
