"""The guards. Their public names are those that `recipe_guard` itself exports."""
