"""The training loop and its parts: stages, optimizers, precision, checkpoints and budget scheduling."""
