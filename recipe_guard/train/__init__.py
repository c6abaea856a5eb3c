"""Training the recipe's own model. Private."""
