"""The version of all that is stored. `runs.migrate` brings older files up to it."""

FORMAT = 4
