import qnn_exec as qe

b = qe.GraphBuilder()
b.output(b.op("Relu", [b.input("x", (1, 64), "float32")], (1, 64), name="y"))
qe.Program(b).save("model.qnnp")

with qe.load("model.qnnp", backend="htp") as ctx:  # on the board
    ctx.set_performance("burst")
    step = ctx.graph().bind()
    step.run()
    print("zero-copy" if ctx.takes_handles else "by address")
