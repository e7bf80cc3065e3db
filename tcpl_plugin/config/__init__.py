"""The settings of a run, and the shipped recipes."""
