"""Working out what a run's pages show. `report` draws them."""
