"""What the Parquet, Arrow, JSON Lines and CSV readers share."""
