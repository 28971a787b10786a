"""Times keras_fractal beside the same networks from stock Keras layers, in alternating rounds."""
