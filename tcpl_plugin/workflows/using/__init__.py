"""Using a stored run."""
