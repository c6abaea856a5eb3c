"""What a run tells its user: facts read from DATA and EXP, a verdict on them, and the page. Private."""
