"""From prepared cuts to batches: buckets, loaders and augmentation."""
