"""From settings to a `Training`: the step, the callbacks, the loop and checkpoints."""
