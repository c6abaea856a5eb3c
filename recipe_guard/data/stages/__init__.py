"""The stages of preparation."""
