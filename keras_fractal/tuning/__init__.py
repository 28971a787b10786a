"""Searches over settings, with KerasTuner."""
