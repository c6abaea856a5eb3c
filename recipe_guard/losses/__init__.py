"""The pruned transducer loss. Only `recipe_guard.losses.builtin` is public."""
