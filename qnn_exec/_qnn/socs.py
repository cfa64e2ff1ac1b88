"""Snapdragon SoCs: their names, QNN's numbers, and what their NPUs can do. docs/reference/socs.md lists the sources."""

import operator
import re
from typing import NamedTuple

# It runs float models, which the library's own default (v68) cannot always finalize.
HOST_DEFAULT = "SM8650"

_FIRST_TO_SHARE_WEIGHTS = 73
# QNN 2.51's compiler estimates a graph's time for these SoCs alone.
_WITH_ESTIMATOR = (77, 52, 62, 72)
# SoCs by their VTCM in MB, where a source gives it.
_BY_VTCM_MB = {
    2: (35, 45, 46, 58, 93),
    4: (30, 68, 70, 95, 96),
    8: (36, 39, 42, 43, 52, 53, 57, 60, 62, 69, 75, 77, 87, 88, 97),
    16: (72,),
}
# What QNN's compiler asks for by default, even of an SoC that has less.
_QNNS_VTCM_MB = 4


class Soc(NamedTuple):
    number: int
    htp: int
    runs_floats: bool
    names: tuple[str, ...]  # Messages use the first.

    @property
    def shares_weights(self) -> bool:
        return self.htp >= _FIRST_TO_SHARE_WEIGHTS


SOCS = (
    Soc(30, 68, True, ("SM8350", "SM8350P", "Snapdragon 888")),
    Soc(32, 68, False, ("SM7350",)),
    Soc(34, 68, False, ("SM8325",)),
    Soc(35, 68, False, ("SM7325", "778G")),
    Soc(36, 69, True, ("SM8450", "QCS8450", "8 Gen 1")),
    Soc(37, 68, False, ("SC8280X", "SC8280XP", "8cx Gen 3", "Dragon Q8B")),
    Soc(38, 68, False, ("SM7315",)),
    Soc(39, 68, True, ("SA8295", "SA8295P")),
    Soc(41, 69, True, ("SM7450",)),
    Soc(42, 69, True, ("SM8475", "8+ Gen 1")),
    Soc(43, 73, True, ("SM8550", "8 Gen 2")),
    Soc(45, 73, False, ("SXR1230P",)),
    Soc(46, 73, False, ("SSG2115P", "SAR2130P")),
    Soc(50, 73, False, ("SM6450",)),
    Soc(52, 73, True, ("SA8255", "SA8255P", "SA8630", "SA8650", "SA8650P", "SA8775", "SA8775P")),
    Soc(53, 69, True, ("SXR2230P",)),
    Soc(54, 69, False, ("SM7475",)),
    Soc(57, 75, True, ("SM8650", "8 Gen 3")),
    Soc(58, 73, False, ("SSG2125P", "SAR1130P")),
    Soc(
        60,
        73,
        True,
        (
            *("SC8380XP", "X Elite", "X1E78100", "X1E80100", "X1E84100", "X Plus", "X1P64100"),
            *("SC8340XP", "X Plus 8-Core", "X1P42100", "QCS5121", "QCS7181", "IQ-X7181"),
        ),
    ),
    Soc(61, 73, False, ("SM7435",)),
    Soc(62, 68, True, ("SA8540",)),
    Soc(64, 73, False, ("SM7550",)),
    Soc(66, 73, True, ("QCS8550", "QCM8550")),
    Soc(67, 75, True, ("SA8620P", "SA8620", "SA8610", "SA7255", "SA7255P")),
    Soc(68, 73, False, ("SM8635", "8s Gen 3")),
    Soc(69, 79, True, ("SM8750", "SM8750P", "SM8750-AC", "8 Elite", "8 Elite for Galaxy", "QCS8750", "Q-8750")),
    Soc(70, 73, False, ("SM7675", "7+ Gen 3")),
    Soc(72, 81, True, ("SA8797",)),
    Soc(73, 73, False, ("SM7635",)),
    Soc(74, 73, False, ("SM6650",)),
    Soc(75, 79, True, ("SXR2330P",)),
    Soc(76, 73, False, ("SM6475",)),
    Soc(77, 73, True, ("QCS9100", "QCS9075", "IQ-9075")),
    Soc(78, 73, False, ("QCM6690", "QCS6690", "Q-6690")),
    Soc(82, 75, True, ("QCS8300", "QCS8275", "IQ-8275", "Ventuno Q")),
    Soc(85, 73, False, ("SM8735",)),
    Soc(86, 73, False, ("SM7750", "7 Gen 4", "QCS7790", "Q-7790")),
    Soc(87, 81, True, ("SM8850", "SM8850-AD", "8 Elite Gen 5")),
    Soc(88, 81, True, ("SC8480XP", "X2 Elite", "X2 Elite Extreme")),
    Soc(90, 75, True, ("QCS8625",)),
    Soc(93, 68, False, ("QCS6490", "QCM6490", "RB3 Gen 2", "Rubik Pi 3", "Dragon Q6A")),
    Soc(94, 81, True, ("SC8440XP",)),
    Soc(95, 81, False, ("SAR2230P",)),
    Soc(96, 81, False, ("SW6100",)),
    Soc(97, 81, True, ("SM8845", "SM8845P")),
    Soc(103, 85, True, ("SM8975", "8 Elite Extreme Gen 6")),
    Soc(113, 85, True, ("SM8950", "8 Elite Gen 6")),
)

# SoCs of well-known boards whose DSP, if any, is older than the first HTP.
_WITHOUT_HTP = ("SDM845", "SM8150", "SM8250", "QRB5165", "QRB4210", "QCS7230", "QCS610", "QCS2290", "QCM2290")


def _spelling(name: str) -> str:
    """Normalize a name, so that 'Snapdragon X Elite', 'x-elite' and 'qualcomm-snapdragon-x-elite' are equal."""
    return re.sub(r"QUALCOMM|SNAPDRAGON|DRAGONWING|[^A-Z0-9+]", "", name.upper())


_BY_NUMBER = {soc.number: soc for soc in SOCS}
_BY_SPELLING = {_spelling(name): soc for soc in SOCS for name in soc.names}


def find(number: int) -> Soc | None:
    return _BY_NUMBER.get(number)


def _number_named(name: str) -> int:
    spelling = _spelling(name)
    if spelling in _BY_SPELLING:
        return _BY_SPELLING[spelling].number
    if spelling in _WITHOUT_HTP:
        raise ValueError(f"SoC {name!r} has no HTP, the NPU that this library runs on: the first was in the SM8350")
    import difflib

    names = {_spelling(known): known for soc in SOCS for known in soc.names}
    similar = ", ".join(names[close] for close in difflib.get_close_matches(spelling, names))
    hint = f" (similar names: {similar})" if similar else ""
    usual = ", ".join(sorted(soc.names[0] for soc in SOCS))
    raise ValueError(f"unknown SoC {name!r}{hint}: give QNN's number for it, or one of {usual}")


def number_of(soc: str | int) -> int:
    if isinstance(soc, str):
        soc = int(soc) if soc.strip().isdecimal() else _number_named(soc)
    if isinstance(soc, bool) or not 0 < operator.index(soc) < 2**31:
        raise ValueError(f"an SoC's number is a positive integer, not {soc!r}")
    return operator.index(soc)


def name_of(number: int) -> str:
    return soc.names[0] if (soc := find(number)) else str(number)


def shares_weights(number: int) -> bool:
    """Whether the SoC is known to load a binary whose graphs share weights."""
    return bool((soc := find(number)) and soc.shares_weights)


def lacks_floats(number: int) -> bool:
    """Whether the SoC is known to run only quantized models."""
    return bool((soc := find(number)) and not soc.runs_floats)


def vtcm_mb(number: int) -> int | None:
    """Return the most VTCM that the SoC gives a graph, if that is known."""
    return next((size for size, numbers in _BY_VTCM_MB.items() if number in numbers), None)


def default_vtcm_mb(number: int) -> int | None:
    """Return the VTCM to ask for, or None if QNN's own choice will do."""
    return most if (most := vtcm_mb(number)) and most < _QNNS_VTCM_MB else None


def nearest_with_estimator(number: int) -> int:
    """Return this SoC if the compiler estimates times for it, and else the one whose HTP is nearest to its own."""
    if number in _WITH_ESTIMATOR:
        return number
    htp = soc.htp if (soc := find(number)) else max(each.htp for each in SOCS)
    return min(_WITH_ESTIMATOR, key=lambda other: abs(_BY_NUMBER[other].htp - htp))


def quantized_model_advice(number: int, is_onnx: bool) -> str:
    """Say what to do about a float node that an SoC without floats has refused."""
    how = (
        'Compile it with quantize="w8a16" and samples= (--quantize w8a16 --samples FILES)'
        if is_onnx
        else "Give its tensors an integer dtype and a qe.Quantization, with Quantize and Dequantize ops for float edges"
    )
    return (
        f"The NPU of the {name_of(number)} has no float arithmetic, so it needs a quantized model. "
        f"{how}; docs/guide/quantizing.md has an example"
    )
