"""Single-process inference with a trained model, and the file formats of models."""
