"""Snapdragon names and QNN's numbers for them."""

import operator

# It runs float models, which the library's own default (v68) cannot always finalize.
HOST_DEFAULT = "SM8650"

NUMBERS = {
    "SM8350": 30, "SM7350": 32, "SM8325": 34, "SM7325": 35, "SM8450": 36, "SC8280X": 37, "SM7315": 38,
    "SA8295": 39, "SM7450": 41, "SM8475": 42, "SM8550": 43, "SXR1230P": 45, "SSG2115P": 46, "SM6450": 50,
    "SA8255": 52, "SXR2230P": 53, "SM7475": 54, "SM8650": 57, "SSG2125P": 58, "SC8380XP": 60, "SM7435": 61,
    "SA8540": 62, "SM7550": 64, "QCS8550": 66, "SA8620P": 67, "SM8635": 68, "SM8750": 69, "SM7675": 70,
    "SA8797": 72, "SM7635": 73, "SM6650": 74, "SXR2330P": 75, "SM6475": 76, "QCS9100": 77, "QCM6690": 78,
    "QCS8300": 82, "SM8735": 85, "SM7750": 86, "SM8850": 87, "SC8480XP": 88, "QCS8625": 90, "QCS6490": 93,
    "SM8845": 97,
}  # fmt: skip


def number_of(soc: str | int) -> int:
    if isinstance(soc, str):
        name = soc.strip().upper()
        if name not in NUMBERS and not name.isdecimal():
            raise ValueError(f"unknown SoC {soc!r}: give QNN's number for it, or one of {', '.join(sorted(NUMBERS))}")
        soc = NUMBERS.get(name) or int(name)
    if isinstance(soc, bool) or not 0 < operator.index(soc) < 2**31:
        raise ValueError(f"an SoC's number is a positive integer, not {soc!r}")
    return operator.index(soc)


def name_of(number: int) -> str:
    return next((name for name, known in NUMBERS.items() if known == number), str(number))
