#!/usr/bin/env bash
# A short set on older QNN releases, whose layouts differ.
set -euo pipefail
python=$1
tests=(tests/compile_onnx/test_onnx_graphs.py::test_two_files_share_the_weights_that_they_have_in_common
    tests/formats/test_model_files.py::test_a_dlc_is_compiled_once_and_runs_without_copies
    tests/run/test_run.py tests/backends/test_registration.py tests/formats/test_load.py
    tests/compile/test_compile.py::test_socs_and_options_reach_the_binary
    tests/compile/test_compile.py::test_shared_weights_are_stored_once
    tests/compile/test_compile.py::test_a_quantized_convolution_with_per_axis_weights
    tests/compile_onnx/test_onnx.py::test_dynamic_shapes_names_and_external_data)

for version in 2.5.0 2.3.0; do
    wheel=$PWD/build/qnn-$version
    packages=("onnxruntime-qnn==$version")
    if [ "$version" = 2.3.0 ]; then
        packages+=("onnxruntime==1.24.*") # Its converter is refused by today's onnxruntime.
        tests+=(tests/platforms/older_qnn)
    fi
    [ -d "$wheel" ] || "$python" -m pip install --quiet --no-deps --target "$wheel" "${packages[@]}"
    echo "onnxruntime-qnn $version"
    PYTHONPATH=$wheel "$python" -m pytest -q "${tests[@]}"
done
