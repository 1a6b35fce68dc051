"""Where a loader's time goes."""
