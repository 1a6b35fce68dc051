"""Hands collated batches to the trainer's framework and device."""
