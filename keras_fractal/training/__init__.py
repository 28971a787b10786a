"""From settings to a finished run folder: one objective and one loop, with a step for each backend."""
