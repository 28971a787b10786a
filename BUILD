# The third-party packages come from the python3 on PATH: run `make test` once, then activate .venv.

py_library(
    name = "library",
    srcs = glob(["keras_fractal/**/*.py"]),
    data = glob(["keras_fractal/**/*.html"]),
    visibility = ["//visibility:public"],
)

py_binary(
    name = "keras-fractal",
    srcs = ["keras_fractal/__main__.py"],
    main = "keras_fractal/__main__.py",
    deps = [":library"],
)

py_test(
    name = "all_tests",
    size = "enormous",
    srcs = glob([
        "tests/**/*.py",
        "tools/**/*.py",
    ]),
    data = glob([
        "*.md",
        "LICENSE",
        "docs/**",
        "pyproject.toml",
        "saved_models/README.md",
        "saved_models/cifar10_example/**",
        "tests/formats/**",
    ]),
    main = "tests/__main__.py",
    deps = [":library"],
)
