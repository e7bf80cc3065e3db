"""Measures of a finished model."""
