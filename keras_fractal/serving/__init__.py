"""A small server that speaks TensorFlow Serving's REST API."""
