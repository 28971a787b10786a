"""Benchmarks and experiments. They use the package as its users do."""
