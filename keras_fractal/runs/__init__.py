"""The run folder: its files, their formats, and what can be done with a finished run."""
