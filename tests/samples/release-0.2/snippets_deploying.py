import qnn_exec as qe

b, steps = qe.GraphBuilder(), qe.Quantization(scale=0.1, zero_point=128)
b.output(b.op("Relu", [b.input("x", (1, 64), "uint8", steps)], (1, 64), name="y", quantization=steps))
qe.Program(b).save("model.qnnp")

with qe.load("model.qnnp", backend="htp") as ctx:  # on the board
    ctx.set_performance("burst")
    step = ctx.graph().bind()
    step.run()
    print("zero-copy" if ctx.takes_handles else "by address")
