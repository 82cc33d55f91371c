"""The inputs and records of a training run: its config, datasets, initial weights and results."""
