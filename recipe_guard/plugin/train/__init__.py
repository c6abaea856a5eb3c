"""The guards around a training script."""
