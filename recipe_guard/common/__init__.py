"""What every other folder may use: errors, files, the console, the budget, and the batch and its faults."""
