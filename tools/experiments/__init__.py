"""The papers' experiments: each trains what it needs, measures, and draws."""
