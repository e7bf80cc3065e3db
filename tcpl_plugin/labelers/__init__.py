"""Choosing which target images to train on, and with which labels."""
