"""Which rank this process is, and which rows of a step fall to it."""
