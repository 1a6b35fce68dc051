"""Adapters that run other libraries' trainers on a feedline loader."""
