import qnn_exec as qe
import sharedmem as sm

b = qe.GraphBuilder("step")
cache = b.input("cache", (4, 64), "float32")
b.output(b.op("ReduceSum", [cache], (1, 64), name="slot", params={"axes": [0], "keep_dims": True}))
ctx = qe.compile([b], backend="sim")

kv = sm.Arena({"k0": ((4, 64), "float32")})
k0 = kv["k0"].numpy()
slots = [k0[position : position + 1] for position in range(1, 4)]
ctx.register([kv, slots])

k0[0] = 1
with sm.profile() as p:
    for slot in slots:
        ctx.graph().run({"cache": k0}, out={"slot": slot})
assert k0[:, 0].round().tolist() == [1, 1, 2, 4]
assert p.registrations == 0 and not p.copies

step = ctx.graph().bind(inputs={"cache": kv["k0"]})
step.inputs["cache"][...] = 2
assert round(step.run()["slot"][0, 0]) == 8

manager = sm.SharedBuffer.instance()
block = manager.alloc_mem(4096, 256)
info = sm.CustomMemTensorInfo(block, block + 1024, 1024, 1024, (4, 64), "float32")
manager.add_custom_mem_tensor_info(info)
assert manager.get_custom_mem_base(block + 1024) == block

view = sm.Buffer.from_address(info.tensor_addr).tensor(info.shape, info.dtype)
manager.free_mem(block)  # forgets its tensors; the view keeps the memory
assert info not in manager.custom_mem_tensor_infos()
