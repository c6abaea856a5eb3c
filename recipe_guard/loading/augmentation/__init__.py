"""Making training speech sound as it may in use: at another speed and level, in a room, in noise, on a telephone."""
