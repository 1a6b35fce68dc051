"""The readers of `stream=True`: each goes through a shard once, with no index."""
