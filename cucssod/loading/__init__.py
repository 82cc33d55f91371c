"""Data loading, from image files to augmented batches."""
