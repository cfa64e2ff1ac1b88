"""Tells wrong results from those that rounding explains.

The chain is computed again and again on the CPU, each time with random errors of the size that half precision and
quantization bring to each node. A result is right if it lies among those. So an ill-conditioned chain, or a Floor of
nearly a whole number, is allowed much, and a chain that only moves values is allowed nothing.
"""

import numpy as np
from chains import LARGEST_HALF, Invalid, evaluate

# One step of half precision, relative to the value, and its smallest normal number: the NPU may drop what is below.
_STEP, _TINY = 2.0**-10, 2.0**-14
_TRIALS = (0, 8, 32, 160, 600)

# fmt: off
_EXACT = {
    "Abs", "ArgMax", "ArgMin", "Ceil", "Clip", "Concat", "DepthToSpace", "Dropout", "Equal", "Expand", "Flatten",
    "Floor", "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "Greater", "GreaterOrEqual", "Hardmax",
    "Identity", "Less", "LessOrEqual", "Max", "MaxPool", "Min", "Neg", "OneHot", "Pad", "ReduceMax", "ReduceMin",
    "Relu", "Reshape", "Round", "Sign", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose",
    "Trilu", "Unsqueeze", "Where",
}
# These are approximated, or pass through values near 1, so their error does not shrink with their result.
_APPROXIMATED = {
    "Acos", "Asin", "Atan", "Attention", "Celu", "Cos", "Elu", "Erf", "GRU", "Gelu", "HardSigmoid", "HardSwish", "LSTM",
    "Log", "LogSoftmax", "Mish", "RNN", "ReduceLogSum", "ReduceLogSumExp", "Selu", "Sigmoid", "Sin", "Softplus",
    "Swish", "Tanh",
}
# fmt: on
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MERGED_INTO_LAYERS = {"Gelu": 0.004, "Sigmoid": 0.004, "Tanh": 0.008}
_ROUNDING_TO_STEPS = {"DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear"}


def _errors(random, shape):
    """Returns numbers from -1 to 1: each its own, or all alike, as a bias is. Zero leaves only the rounding."""
    return random.uniform(-1, 1, shape) if random.random() < 0.5 else np.full(shape, random.choice((-1.0, 0, 1.0)))


def _disturbed(random, value, relative, absolute=0.0):
    if value.dtype.kind != "f":
        return value
    wide = value.astype(np.float64)
    direction = np.where(wide < 0, random.choice((-1, 1)), 1)  # A bias can be towards zero, or away from it.
    changed = wide + direction * (np.abs(wide) * relative + absolute) * _errors(random, value.shape)
    if absolute and random.random() < 0.5:
        changed = np.where(np.abs(wide) < absolute, 0, changed)
    # What lies beyond half precision is a mask.
    return np.where(np.abs(wide) < LARGEST_HALF, changed.astype(np.float16), value).astype(value.dtype)


def _operands(random, node, values):
    """Errors in the operands stand for those in a sum's terms, which may cancel."""
    if node.op_type == "TopK":  # Equal values come in any order.
        return values | {node.input[0]: _disturbed(random, values[node.input[0]], _STEP, _TINY)}
    if node.op_type in _EXACT or node.op_type in ("Cast", "DequantizeLinear"):
        return values
    names = node.input[:1] if node.op_type in ("QuantizeLinear", "Resize", "Pow") else filter(None, node.input)
    return values | {name: _disturbed(random, values[name], _STEP) for name in names}


def _result(random, node, value, layers):
    """`layers` names the results of the chain's layers."""
    if node.op_type in _ROUNDING_TO_STEPS and value.dtype.kind in "iu":
        limits = np.iinfo(value.dtype)
        steps = np.rint(_errors(random, value.shape) * max(1, (limits.max - limits.min) * _STEP / 2))
        return np.clip(value + steps, limits.min, limits.max).astype(value.dtype)
    if node.op_type in _EXACT:
        return value
    if node.op_type in _MERGED_INTO_LAYERS and node.input[0] in layers:
        return _disturbed(random, value, _STEP, _MERGED_INTO_LAYERS[node.op_type])
    if node.op_type in _APPROXIMATED:
        return _disturbed(random, value, 4 * _STEP, 2 * _STEP)
    return _disturbed(random, value, 2 * _STEP, _TINY * (node.op_type != "Cast"))


def _with_weighed_errors(random, node, values, result):
    """These multiply their input by rounded weights, so their error follows that input, however small the result."""
    if node.op_type not in ("Cos", "Resize", "Sin", "STFT", "Swish") or result.dtype.kind != "f":
        return result
    sizes = np.abs(values[node.input[0]])
    steps = {"Cos": 1, "Sin": 1, "Swish": 2}.get(node.op_type)
    # The CPU provider's own coordinates are float32, which is coarse far along an axis.
    coordinates = max(sizes.shape, default=1) * 2.0**-23 * (node.op_type == "Resize")
    error = sizes * steps * _STEP if steps else float(sizes.max()) * (_STEP / 2 + coordinates)
    return np.asarray(result + error * _errors(random, result.shape), result.dtype)


def _has_rounded_operand(node, chain):
    operands = (chain.values[name] for name in node.input)
    return any(each.dtype.kind == "f" and np.any(each != each.astype(np.float16)) for each in operands)


def _equal_once_rounded(node, values):
    """Floats within two steps can become one number, which random errors alone would almost never make of them."""
    left, right = (values[name].astype(np.float64) for name in node.input)
    return {node.output[0]: np.asarray(np.abs(left - right) <= np.abs(left) * 2 * _STEP)}


def _top_k_with_ties(node, opset, values, takes_the_last):
    """Give each value the index of the first or the last that equals it. The NPU may take any of them."""
    axis, data = next((each.i for each in node.attribute if each.name == "axis"), -1), values[node.input[0]]
    results = evaluate(node, opset, values)
    best, rows = (np.moveaxis(each, axis, -1) for each in (results[node.output[0]], data))
    is_equal = best[..., None] == rows[..., None, :]
    places = rows.shape[-1] - 1 - is_equal[..., ::-1].argmax(-1) if takes_the_last else is_equal.argmax(-1)
    return results | {node.output[1]: np.moveaxis(places, -1, axis)}


def _between_steps(random, quantize, values):
    """Saturate, but do not round: QNN often keeps floats in place of a QuantizeLinear and its DequantizeLinear."""
    value, scale, zero_point = (values[name] for name in quantize.input)
    limits = np.iinfo(zero_point.dtype)
    low, high = ((end - zero_point.item()) * scale.item() for end in (limits.min, limits.max))
    return np.asarray(np.clip(value + scale.item() / 2 * _errors(random, value.shape), low, high), value.dtype)


def _at_8_bits(random, dequantize, values):
    """The converter has a 16-bit MatMul read its second operand at 8 bits, unless that is a weight."""
    stored, scale, value = (values[name] for name in (*dequantize.input[:2], dequantize.output[0]))
    if stored.itemsize != 2 or scale.size != 1:
        return {}
    return {dequantize.output[0]: np.asarray(value + 256 * scale.item() * _errors(random, value.shape), value.dtype)}


def _made_symmetric(random, dequantize, values):
    """A convolution or a 16-bit layer has its 8-bit weights rounded again, if a signed byte cannot hold them."""
    scale, value = values[dequantize.input[1]], values[dequantize.output[0]]
    if values[dequantize.input[0]].itemsize != 1 or scale.size != 1 or np.abs(value).max() < 127.5 * scale.item():
        return {}
    return {dequantize.output[0]: np.asarray(value + scale.item() * random.uniform(-1, 1, value.shape), value.dtype)}


def _second_operand(random, node, dequantizing, chain, values):
    """Returns a quantized layer's second operand as QNN has it, if that is coarser than the model's."""
    first, second = (dequantizing.get(name) for name in node.input[:2])
    if not (first and second):
        return {}
    if second.input[0] in chain.constants:
        is_affected = values[first.input[0]].itemsize == 2 or node.op_type.startswith("Conv")
        return _made_symmetric(random, second, values) if is_affected else {}
    return _at_8_bits(random, second, values) if node.op_type == "MatMul" else {}


def _is_lost(node, value, values, chain):
    lost = ~(np.abs(value) <= LARGEST_HALF)
    if node.op_type in ("Div", "Reciprocal"):  # A divisor that can have either sign can be zero.
        return lost | (np.sign(values[node.input[-1]]) != np.sign(chain.values[node.input[-1]]))
    return lost


def _trial(random, chain, taken):
    """Returns every tensor's value with random errors. Later nodes read `taken` in place of those tensors."""
    values = chain.inputs | chain.constants
    quantizing = {node.output[0]: node for node in chain.nodes if node.op_type == "QuantizeLinear"}
    dequantizing = {node.output[0]: node for node in chain.nodes if node.op_type == "DequantizeLinear"}
    layers = {node.output[0] for node in chain.nodes if node.op_type in _LAYERS}
    for node in chain.nodes:
        source = quantizing.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        is_pair = source and source.input[1:] == node.input[1:] and len(node.input) == 3
        if is_pair and values[node.input[1]].size == 1 and random.random() < 0.3:
            results = {node.output[0]: _between_steps(random, source, values)}
        elif node.op_type == "TopK" and values[node.input[0]].dtype.kind == "f" and random.random() < 0.3:
            results = _top_k_with_ties(node, chain.opset, values, random.choice((False, True)))
        elif node.op_type == "Equal" and _has_rounded_operand(node, chain) and random.random() < 0.3:
            results = _equal_once_rounded(node, chain.values)
        elif node.op_type in _LAYERS:
            operands = values | _second_operand(random, node, dequantizing, chain, values)
            results = evaluate(node, chain.opset, _operands(random, node, operands))
        else:
            results = evaluate(node, chain.opset, _operands(random, node, values))
        for name, value in results.items():
            # Where rounding leads out of a function's domain, or out of range, any number may come of it.
            if value.dtype.kind == "f" and (lost := _is_lost(node, value, values, chain)).any():
                lost = lost & (np.abs(chain.values[name]) <= LARGEST_HALF)
                value = np.where(lost, LARGEST_HALF * _errors(random, value.shape), value).astype(value.dtype)
            values[name] = _result(random, node, _with_weighed_errors(random, node, values, value), layers)
        values |= taken
    return values


def _outside(found, low, high):
    if found.dtype.kind != "f":
        return (found < low) | (found > high)
    # A sample of errors does not reach their extremes.
    margin = (high - low) / 2 + np.maximum(np.abs(low), np.abs(high)) * _STEP + _TINY
    return ~((low - margin <= found) & (found <= high + margin)) & (high - low < LARGEST_HALF)


@np.errstate(all="ignore")
def difference(chain, results):
    """Returns what is wrong with the results, or "" if they are right."""
    for name in chain.outputs:
        found, wanted = results[name], chain.values[name]
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    random = np.random.default_rng(0)
    ranges = {name: [chain.values[name].astype(np.float64)] * 2 for name in chain.outputs}
    # Ties have too many orders to try. The NPU's own is judged by itself, and what follows is judged by it.
    rankings = {name: results[name] for name in chain.rankings if name in chain.outputs}
    for count in _TRIALS:
        for trial in range(count):
            taken = rankings if trial % 4 == 0 else {}
            try:
                values = _trial(random, chain, taken)
            except Invalid:  # An index that was computed from floats has left its table.
                continue
            for name in ranges.keys() - taken:
                low, high = ranges[name]
                ranges[name] = np.minimum(low, values[name]), np.maximum(high, values[name])
        wrong = {name: mask for name in ranges if (mask := _outside(results[name], *ranges[name])).any()}
        if not wrong:
            return ""
    name, mask = next(iter(wrong.items()))
    found, wanted = results[name], chain.values[name]
    worst = np.unravel_index(np.argmax(np.where(mask, np.abs(np.float64(found) - wanted), -1)), mask.shape)
    place = f"{name}{list(map(int, worst))}"
    return f"{mask.sum()} of {mask.size} are wrong: {place} is {found[worst]:.10g}, not {wanted[worst]:.10g}"
