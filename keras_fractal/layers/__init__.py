"""The custom layers. Importing this package registers them with Keras."""

from keras_fractal.layers.branch import Branch
from keras_fractal.layers.chain import Chain
from keras_fractal.layers.drop_path import DropPath
from keras_fractal.layers.initializers import Caffe, Dirac, Glorot, He
from keras_fractal.layers.join import FractalJoin
from keras_fractal.layers.norm import BatchNorm
from keras_fractal.layers.residual import ResidualUnit
from keras_fractal.layers.spatial import Conv, Halve

__all__ = ["BatchNorm", "Branch", "Chain", "Conv", "DropPath", "FractalJoin", "Halve", "ResidualUnit"]
__all__ += ["Caffe", "Dirac", "Glorot", "He"]
