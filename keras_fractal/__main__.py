"""`python -m keras_fractal`."""

from keras_fractal.cli.main import main

main()
