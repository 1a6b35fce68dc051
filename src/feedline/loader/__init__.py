"""The loader: epochs, state, prefetching, collation and delivery."""
