"""An export of any format, with NumPy in and out. Only a SavedModel needs TensorFlow, and none needs Keras."""
