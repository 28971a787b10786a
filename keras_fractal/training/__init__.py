"""From settings to a finished run folder. `settings` alone needs no TensorFlow."""
