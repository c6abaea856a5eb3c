"""Checking the installed libraries and programs against each other. Private."""
