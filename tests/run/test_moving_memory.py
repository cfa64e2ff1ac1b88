"""Other libraries can move or unmap memory that we hold a view of."""

import gc
import mmap
import multiprocessing
import weakref

import numpy as np
import pytest
import torch
from child import in_child
from graphs import assert_close
from support import raises

import qnn_exec as qe
import sharedmem as sm

# Large enough that freed memory is unmapped and a stale access faults.
SHAPE = (1, 1 << 16)
UNMAP_WHEN_FREED = {"MALLOC_MMAP_THRESHOLD_": 1 << 17}


@pytest.fixture(scope="module")
def relu_file(tmp_path_factory):
    path, b = tmp_path_factory.mktemp("models") / "relu.bin", qe.GraphBuilder()
    b.output(b.op("Relu", [b.input("x", SHAPE, "float32")], SHAPE, name="y"))
    with qe.compile([b]) as context:
        context.save(path)
    return path


@in_child(env=UNMAP_WHEN_FREED)
def test_a_binding_notices_that_torch_moved_its_tensor(relu_file):
    graph = qe.load(relu_file, "sim").graph()
    for make in (lambda: torch.zeros(SHAPE), lambda: sm.Tensor(SHAPE, "float32").torch()):
        for as_given in (lambda tensor: tensor, lambda tensor: tensor.numpy()[:]):
            y = make()
            step = graph.bind(outputs={"y": as_given(y)})
            step.inputs["x"][...] = 3
            step.run()
            queue = multiprocessing.SimpleQueue()
            queue.put(y)
            sm.trim()
            assert_close(step.outputs["y"], 3)
            assert "output 'y' has moved" in raises(ValueError, step.run)
            with sm.profile():
                assert "share_memory_" in raises(ValueError, step.run)
            assert_close(queue.get().numpy(), 3)

            step = graph.bind(outputs={"y": y})
            step.inputs["x"][...] = 4
            y.share_memory_()
            step.run()
            assert y.is_shared()
            assert_close(y.numpy(), 4)


@in_child(env=UNMAP_WHEN_FREED)
def test_a_view_outlives_the_move_of_its_torch_tensor(relu_file):
    graph = qe.load(relu_file, "sim").graph()
    for dtype in ("float32", "bfloat16"):
        tensor = sm.Tensor(SHAPE, dtype).torch().fill_(2)
        view = sm.asarray(tensor)
        tensor.share_memory_()
        sm.trim()
        assert sm.is_shared(view) and (view == 2).all()
        del view
        assert sm.stats().live_buffers == 0

    gc.disable()  # Nothing may wait for the collector.
    x = np.full(SHAPE, 5, "float32")
    for moves in (False, True):
        whole = torch.zeros((2, *SHAPE))
        address = whole.data_ptr()
        views = [graph.run({"x": x}, out={"y": half})["y"] for half in whole]
        assert whole.data_ptr() == address
        if moves:
            whole.share_memory_()
        assert_close(whole.numpy(), 5)
        del whole
        assert_close(views.pop(0), 5)
        assert_close(views.pop(), 5)

    for moves in (False, True):
        memory = np.zeros(SHAPE, "float32")
        tensor, watch = torch.from_numpy(memory), weakref.ref(memory)
        view = graph.run({"x": x}, out={"y": tensor})["y"]
        if moves:
            tensor.share_memory_()
        del memory, tensor
        assert watch() is not None
        del view
        assert watch() is None


@in_child(env=UNMAP_WHEN_FREED)
def test_bound_memory_cannot_be_resized_or_unmapped(relu_file):
    graph = qe.load(relu_file, "sim").graph()
    array, mapping = np.zeros((2, *SHAPE), "float32"), mmap.mmap(-1, graph.outputs["y"].nbytes)
    step = graph.bind({"x": array[1]}, {"y": np.ndarray(SHAPE, "float32", mapping)})
    raises(ValueError, array.resize, 4, refcheck=False)
    raises(BufferError, mapping.close)
    array[1] = 6
    assert_close(step.run()["y"], 6)
    del step
    array.resize(4, refcheck=False)
    mapping.close()


@in_child(env=UNMAP_WHEN_FREED)
def test_a_torch_without_the_swap_call_still_refuses_the_run(relu_file):
    graph = qe.load(relu_file, "sim").graph()

    def missing(storage):
        raise AttributeError

    torch.UntypedStorage._swap_data_ptr_ = property(missing)
    x = torch.ones(SHAPE)
    step = graph.bind({"x": x})
    assert_close(step.run()["y"], 1)
    x.share_memory_()
    assert "input 'x' has moved" in raises(ValueError, step.run)
