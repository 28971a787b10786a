"""The command line. Each command's module has `Flags`, a dataclass, and `run`, which imports the heavy parts."""
