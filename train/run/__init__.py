"""A run's folder: its manifest, its checkpoints, and reading them back."""
