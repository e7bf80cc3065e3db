"""The terms of a step's loss."""
