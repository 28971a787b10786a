"""`Settings` is what was given, a recipe fills in the rest, and `Plan` is the result."""
