"""The loader: its options, its position, and the tasks that it keeps in flight."""
