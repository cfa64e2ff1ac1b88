"""Why a tensor of a run is not read or written in place, besides the reasons that `sharedmem` knows."""

from sharedmem.runtime import events

NO_HANDLES = "a backend without handles"
TURNED_OFF = "registration is turned off"
REFUSED = "mapping refused"
SAME_ADDRESS = "same place as another tensor"
OVERLAP = "overlaps an input"
DATA_DEPENDENT = "shape depends on the data"
APPENDED = "appended to a cache"
KEPT = "returned by Decoder.feed"
PADDED = "padded to a bucket"
FLOAT_EDGE = "float edge of a quantized model"
TRANSPOSED_EDGE = "the NPU transposes it to channels last at each run"
CAST_EDGE = "the NPU casts it to half precision at each run"
SPILL = "intermediates exceed the VTCM"
REWRITTEN_STATE = "state is rewritten whole"


def _compiled_with(option: str, remark: str = "") -> tuple[str, str]:
    return f"graph = qe.compile_onnx(model, **dict(options, {option})).graph(){remark}", ""


events.add_reasons(
    {
        NO_HANDLES: "run on a device's htp backend, or on sim to follow its code path",
        TURNED_OFF: "unset QNN_EXEC_REGISTER",
        REFUSED: "free some shared buffers and call sm.trim(), or run `qnn-exec doctor --selftest`",
        SAME_ADDRESS: "start it at another offset: an address has one registered shape",
        OVERLAP: "give the output memory of its own, or pass overlap=True if the graph is safe to run in place",
        DATA_DEPENDENT: "give the result a fixed shape in the model, as with TopK or padding, or accept this copy",
        APPENDED: "none is needed: only the new positions are copied, and the cache stays where it is",
        KEPT: "none is needed: this one vector is copied so that the next feed does not overwrite it",
        PADDED: "to avoid this copy, pad to a bucket's size yourself, in shared arrays",
        FLOAT_EDGE: "compile with quantized_io=True and use the stored type, which the graph now converts at each run",
        TRANSPOSED_EDGE: "compile with channels_last=[its name], and give it as NHWC; qe.estimate shows the gain",
        CAST_EDGE: "compile with half_io=True, and give it as float16; qe.estimate shows the gain",
        SPILL: "compile with a larger vtcm_mb if the SoC has more, or for smaller inputs; qe.estimate shows the gain",
        REWRITTEN_STATE: "if a run only adds positions, output just those, and use bind(append=...) or compile_decoder",
    },
    {
        NO_HANDLES: ('graph = qe.load(path, backend="sim").graph($graph)', ""),
        TURNED_OFF: ('del os.environ["QNN_EXEC_REGISTER"]; graph = qe.load(path, backend).graph($graph)', ""),
        REFUSED: ("del unused; sm.trim()", ""),
        SAME_ADDRESS: events.IN_SHARED_ARRAY,
        OVERLAP: events.IN_SHARED_ARRAY,
        PADDED: (
            "padded = sm.empty(bucket_shape, dtype)",
            "np.add(a, b, out=padded[:, :length]); padded[:, length:] = 0; outputs = session.run(None, {name: padded})",
        ),
        FLOAT_EDGE: _compiled_with("quantized_io=True"),
        TRANSPOSED_EDGE: _compiled_with("channels_last=$tensors"),
        CAST_EDGE: _compiled_with("half_io=True"),
        SPILL: _compiled_with("vtcm_mb=8", "  # qe.compile takes it too"),
        REWRITTEN_STATE: ("step = graph.bind(append={cache_name: new_positions_name})", "step.run()"),
    },
)
