"""Running recorded training steps again, and restoring the state of a step."""
