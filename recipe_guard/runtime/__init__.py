"""Devices, precision, ranks, worker processes and clusters."""
