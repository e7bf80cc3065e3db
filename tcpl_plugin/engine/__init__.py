"""The training loop and what it leaves on disk. It knows no particular head or loss."""
