"""The stored format of a run: configuration, recipes, directory, checkpoints and migrations."""
