import keras
import numpy as np
import pytest

import keras_fractal as kf
from keras_fractal.models.columns import column_numbers, with_column
from tests.helpers import Unit, finish, numpy, perturb, pixels, start


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("fractal", {"B": 2, "C": 3, "widths": ((8, 4, 4), 8), "stem": "pool"}),
        ("fractal", {"B": 1, "C": 2, "widths": (4,), "unit": kf.ResidualUnit, "dropout": 0.1, "stem": "pool"}),
        ("fractal", {"B": 1, "C": 2, "widths": (4,), "unit": Unit}),
        ("fractal", {"B": 4, "C": 1, "widths": 4}),
        ("resnet", {"depth": 8, "shortcut_scale": 0.5}),
        ("resnet", {"depth": 11, "version": 2, "widths": (4, 4, 8)}),
        ("resnet18", {"widths": (4, 4, 8, 8)}),
    ],
)
def test_folding_equals_the_model_in_stock_layers(name, arguments):
    model, images = perturb(kf.build(name, input_shape=(15, 15, 3), **arguments)), pixels(3, 15, 15, 3) / 1.0
    if "stem" in arguments and arguments["C"] == 2:
        model.get_layer("stem").steps[2].gamma.assign(-np.ones(4))  # Pooling cannot move past a falling function.
    for column in [None, *column_numbers(model)[:1]]:
        expected, folded = numpy(with_column(model, images, column)), kf.fold(model, column)
        np.testing.assert_allclose(numpy(folded(images)), expected, atol=1e-5)
        assert {type(layer).__module__.split(".")[0] for layer in folded.layers} == {"keras"}
        assert not [layer for layer in folded.layers if isinstance(layer, keras.layers.BatchNormalization)]
    np.testing.assert_allclose(numpy(kf.fold(model, column, "bfloat16")(images)), expected, atol=0.05)


def test_folded_models_and_extracted_columns_load_with_keras_alone():
    model = kf.build("fractal", B=1, C=2, widths=(4,), initializer="dirac")
    kf.fold(model).save("folded.keras")
    kf.extract_column(model, 2).save("column.keras")
    code = "import keras; print(*(keras.saving.load_model(f'{n}.keras').output_shape[1] for n in ('folded', 'column')))"
    assert finish(start("-c", code))[0].split() == ["10", "10"]


@pytest.mark.parametrize("C", [1, 2])
def test_parts_are_found_whatever_their_names(C):
    model, images = kf.build("fractal", B=1, C=C, widths=(4,), stem="conv"), pixels(2, 32, 32, 3) / 1.0
    before = kf.cost(model), column_numbers(model), numpy(kf.fold(model, 1)(images)).tolist()
    for i, layer in enumerate(model.layers):
        layer.name = f"renamed{i}"
    assert (kf.cost(model), column_numbers(model), numpy(kf.fold(model, 1)(images)).tolist()) == before
