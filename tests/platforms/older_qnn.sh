#!/usr/bin/env bash
# A short set on older QNN releases, whose layouts differ: first with every package at its declared floor, then as an SDK.
set -euo pipefail
python=$1
built=(tests/formats/test_model_files.py::test_a_dlc_is_compiled_once_and_runs_without_copies
    tests/run/test_run.py tests/backends/test_registration.py tests/formats/test_load.py
    tests/compile/test_compile.py::test_socs_and_options_reach_the_binary
    tests/compile/test_compile.py::test_shared_weights_are_stored_once
    tests/compile/test_compile.py::test_a_quantized_convolution_with_per_axis_weights)
converted=(tests/compile_onnx/test_onnx_graphs.py::test_two_files_share_the_weights_that_they_have_in_common
    tests/compile_onnx/test_onnx.py::test_dynamic_shapes_names_and_external_data
    tests/compile_onnx/test_quantize.py::test_one_call_puts_a_float_model_on_a_board_and_a_warm_start_runs_nothing
    tests/compile_onnx/test_quantize.py::test_poor_agreement_names_the_tensor_that_loses_most
    tests/frontends/test_inference_session.py::test_ort_values_keep_their_memory_alive
    tests/formats/test_ep_context.py::test_a_wrapper_stamped_with_versions_that_onnxruntime_does_not_know_runs
    tests/compile_onnx/test_onnx_parts.py::test_strings_sequences_and_packed_types_pass_through_the_cpu
    tests/compile_onnx/test_onnx_parts.py::test_bfloat16_keeps_its_type_and_values_through_the_cpu)

# Installs packages into a folder that is named after them, unless it exists, and prints its path.
installed() {
    local folder
    folder=$PWD/build/older-$(cksum <<<"$*" | cut -d' ' -f1)
    [ -d "$folder" ] || "$python" -m pip install --quiet --no-deps --only-binary :all: --target "$folder" "$@" >&2 || return
    echo "$folder"
}

floors=$("$python" -c '
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
needed = project["dependencies"] + project["optional-dependencies"]["qnn"]
print(*(line.replace(">=", "==") for line in needed if ";" not in line))')
echo "$floors"
packages=$(installed $floors)
# The installed packages' plugins for pytest may not exist in their older versions.
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$packages "$python" -m pytest -q "${built[@]}" "${converted[@]}"

echo "QNN 2.47, through QNN_SDK_ROOT"
packages=$(installed onnxruntime-qnn==2.3.0)
QNN_SDK_ROOT=$packages/onnxruntime_qnn "$python" -m pytest -q "${built[@]}" tests/platforms/older_qnn
