"""Network architectures and their settings."""
