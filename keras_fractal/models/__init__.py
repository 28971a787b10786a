"""The networks: their builders, their columns and their cost."""
