"""Rules for tensors of five axes, on which ops go wrong that are right on four."""

import onnx_ir as ir

from .rule import Rule, Site


def _broadcasts_over_five_axes(site: Site) -> bool:
    shapes = {site.shape(position) for position in range(len(site.inputs))} - {()}
    return len(site.output_shape) > 4 and site.output_shape[0] > 1 and len(shapes) > 1


def _broadcasts_weights_over_five_axes(site: Site) -> bool:
    is_broadcast = len(site.shape(1)) > 4 and len(site.shape()) > 1 and site.shape()[:-2] != site.shape(1)[:-2]
    return is_broadcast and site.editor.is_constant(site.input(1))


def _over_four_axes(site: Site) -> ir.Value:
    """Merge the leading axes, over which each input is broadcast first."""
    leading, operands = site.output_shape[:-3], []
    for position in range(len(site.inputs)):
        value = site.input(position)
        if len(site.shape(position)) > 3:
            shape = (1,) * (len(site.output_shape) - len(site.shape(position))) + site.shape(position)
            steps = [("Reshape", (*shape[:-3], -1)), ("Expand", (*leading, 1)), ("Reshape", (-1, *shape[-3:]))]
            for op, extents in steps if shape[:-3] != leading else steps[-1:]:
                value = site.requantized(site.step(op, value, site.constant(extents)), position)
        operands.append(value)
    return site.reshape(site.again(*operands), site.output_shape)


# fmt: off
RULES = (
    Rule("Where", "Where", "QNN broadcasts wrongly over five axes",
         _broadcasts_over_five_axes, _over_four_axes),
    Rule("MatMul", "MatMul", "the converter crashes when it broadcasts over five axes",
         _broadcasts_weights_over_five_axes, _over_four_axes),
)
# fmt: on
