"""What every folder needs: devices, ranks, errors, progress and safe writing."""
