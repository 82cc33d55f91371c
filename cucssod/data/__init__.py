"""Data sets: reading, writing and splitting."""
