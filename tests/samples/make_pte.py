"""Makes the .pte samples in this folder. ExecuTorch is not a dependency, so run this in an environment of its own:

pip install executorch==1.5.1 py-cpuinfo
pip install --no-deps --target wheel onnxruntime-qnn==2.5.0
mkdir -p sdk/lib && ln -s "$PWD/wheel/onnxruntime_qnn" sdk/lib/x86_64-linux-clang
QNN_SDK_ROOT=$PWD/sdk LD_LIBRARY_PATH=$PWD/wheel/onnxruntime_qnn python tests/samples/make_pte.py [NAME...]
"""

import sys
from pathlib import Path

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qualcomm
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


class Orders(torch.nn.Module):
    """Every tensor has one shape, and neither the inputs nor the outputs are computed in their order."""

    def forward(self, zeta, unused, alpha, middle):
        first = middle - alpha
        second = first * zeta
        return second + alpha, first, second


class Named(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(torch.arange(12.0).reshape(4, 3))

    def forward(self, ids, *, gain):
        rows = self.table(ids)
        return {"scaled": rows * gain, "rows": rows}


class Double(torch.nn.Module):
    def forward(self, x):
        return x + x


class Square(torch.nn.Module):
    def forward(self, x):
        return x * x


class Totals(torch.nn.Module):
    def __init__(self, start=0.0):
        super().__init__()
        self.register_buffer("total", torch.full((2, 3), start))
        self.register_buffer("squares", torch.zeros(2, 3))

    def forward(self, x):
        self.squares.add_(x * x)
        self.total.add_(x)
        return self.squares - self.total


class Softened(torch.nn.Module):
    def forward(self, x):
        return torch.tanh(x + x) * x


def examples(count):
    return tuple(torch.linspace(-2, 2, 6).reshape(2, 3) + i for i in range(count))


def spec(use_fp16=True, **options):
    htp = qualcomm.generate_htp_compiler_spec(use_fp16=use_fp16)
    return qualcomm.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, htp, **options)


def lower(module, inputs, compiler_spec=None, **options):
    return qualcomm.to_edge_transform_and_lower_to_qnn(module, inputs, compiler_spec or spec(), **options)


def methods(**options):
    modules, inputs = {"double": Double(), "square": Square()}, {"double": examples(1), "square": (torch.ones(5),)}
    return lower(modules, inputs, dict.fromkeys(modules, spec(**options)), constant_methods={"get_size": 5}).to_executorch()


def named():
    from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner
    from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext

    program = torch.export.export(Named(), (torch.tensor([1, 3], dtype=torch.int32),), {"gain": torch.ones(2, 3)})
    with QnnManagerContext({"forward": (options := spec())}):
        return to_edge_transform_and_lower(program, partitioner=[QnnPartitioner(options)]).to_executorch()


def quantized():
    prepared = prepare_pt2e(torch.export.export(Double(), examples(1)).module(), QnnQuantizer())
    prepared(*examples(1))
    return lower(convert_pt2e(prepared), examples(1), spec(use_fp16=False)).to_executorch()


def chained():
    """Two delegates, with nothing between them."""
    from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext

    def lowered(module):
        with QnnManagerContext({"forward": (options := spec())}):
            return to_backend(
                "QnnBackend", to_edge(torch.export.export(module, examples(1))).exported_program(), options
            )

    class Chain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = lowered(Double()), lowered(Square())

        def forward(self, x):
            return self.second(self.first(x))

    return to_edge(torch.export.export(Chain(), examples(1))).to_executorch()


def xnnpack():
    program = torch.export.export(Double(), examples(1))
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


SAMPLES = {
    "orders": lambda: lower(Orders(), examples(4)).to_executorch(),
    "online": lambda: lower(Orders(), examples(4), spec(online_prepare=True)).to_executorch(
        ExecutorchBackendConfig(extract_delegate_segments=False)
    ),
    "methods": methods,
    "online-methods": lambda: methods(online_prepare=True),
    "named": named,
    "quantized": quantized,
    "chained": chained,
    "state": lambda: lower(Totals(), examples(1)).to_executorch(),
    "state-outside": lambda: lower(Totals(10.0), examples(1), skip_mutable_buffer=True).to_executorch(
        ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])])
    ),
    "kernels": lambda: lower(Softened(), examples(1), skip_node_op_set={"aten.tanh.default"}).to_executorch(),
    "xnnpack": xnnpack,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SAMPLES:
        Path(__file__).with_name(f"{name}.pte").write_bytes(SAMPLES[name]().buffer)
