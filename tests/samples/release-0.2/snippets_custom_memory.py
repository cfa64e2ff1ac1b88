import qnn_exec as qe
import sharedmem as sm

b = qe.GraphBuilder("step")
rows = b.input("cache", (4, 64), "float32")
b.output(b.op("ReduceSum", [rows], (1, 64), name="total", params={"axes": [0], "keep_dims": True}))
ctx = qe.compile([b], backend="sim")
graph = ctx.graph()

arena = sm.Arena({"cache": ((4, 64), "float32"), "total": ((1, 64), "float32")})
ctx.register(arena)

with sm.profile() as p:
    graph.run({"cache": arena["cache"]}, out={"total": arena["total"]})
assert p.registrations == 0 and not p.copies

step = graph.bind(inputs={"cache": arena["cache"]})
step.inputs["cache"][...] = 2
assert round(step.run()["total"][0, 0]) == 8

c = qe.GraphBuilder("count")
operands = [c.input("h", (4,), "float32"), c.input("x", (4,), "float32")]
c.output(c.op("ElementWiseAdd", operands, (4,), name="h_next"))

counter = qe.compile([c], backend="sim").graph().bind(state={"h": "h_next"})
counter.inputs["x"][...] = 1
counter.run()
assert round(counter.run()["h_next"][0]) == round(counter.inputs["h"][0]) == 2
counter.reset()
assert not counter.inputs["h"].any()

cache = arena["cache"].numpy()
cache[...] = 1
graph.run({"cache": cache}, out={"total": cache[3:]}, copy=False, overlap=True)
assert cache[:, 0].round().tolist() == [1, 1, 1, 4]

manager = sm.SharedBuffer.instance()
block = manager.alloc_mem(4096, 256)
info = sm.CustomMemTensorInfo(block, block + 1024, 1024, 1024, (4, 64), "float32")
manager.add_custom_mem_tensor_info(info)
assert manager.get_custom_mem_base(block + 1024) == block

view = sm.Buffer.from_address(info.tensor_addr).tensor(info.shape, info.dtype)
manager.free_mem(block)  # forgets its tensors; the view keeps the memory
assert info not in manager.custom_mem_tensor_infos()

with sm.profile() as p:
    for _ in range(100):
        graph.run({"cache": sm.zeros((4, 64), "float32")})
assert p.registrations <= 2

with sm.profile() as p:
    graph.run({"cache": cache}, out={"total": cache[:1]}, overlap=True)
assert [(row.tensor, row.reason) for row in p.copies] == [("total", "same place as another tensor")]
