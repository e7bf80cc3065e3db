"""A stored run: training and writing it, reading it, and the commands that use it."""
