"""Whether a context binary suits an NPU and a QNN release, judged from what the binary says about itself."""

import re
from typing import NamedTuple

from .._model.binary_info import BinaryInfo
from . import socs

# onnxruntime-qnn holds that no binary for an earlier HTP runs on this one or a later one.
_FIRST_OF_SECOND_GENERATION = 73


class Npu(NamedTuple):
    soc: int
    vtcm_mb: int | None


class Mismatch(NamedTuple):
    what: str
    advice: str
    is_certain: bool = True


def release_of(build_id: str) -> list[int]:
    """Return the major and minor numbers of a QNN release."""
    return [int(number) for number in re.findall(r"\d+", build_id)[:2]]


def most_vtcm_mb(info: BinaryInfo) -> int:
    return max((graph.vtcm_mb or 0 for graph in info.graphs.values()), default=0)


def soc_mismatch(info: BinaryInfo, npu: Npu) -> Mismatch | None:
    if info.soc in (0, npu.soc):
        return None
    theirs, ours, name = socs.find(info.soc), socs.find(npu.soc), socs.name_of(npu.soc)
    what, advice = f"it was compiled for the {socs.name_of(info.soc)}", f"compile it again with --soc {name}"
    if not theirs or not ours:
        return Mismatch(f"{what}, and not for the {name}", advice, is_certain=False)
    is_certain = theirs.htp > ours.htp or theirs.htp < _FIRST_OF_SECOND_GENERATION <= ours.htp
    what = f"{what} (HTP v{theirs.htp}), and not for the {name} (HTP v{ours.htp})"
    if theirs.runs_floats and not ours.runs_floats:
        what += ", which runs only quantized models"
    return Mismatch(what, advice, is_certain)


def vtcm_mismatch(info: BinaryInfo, npu: Npu) -> Mismatch | None:
    if not npu.vtcm_mb or most_vtcm_mb(info) <= npu.vtcm_mb:
        return None
    what = f"it asks for {most_vtcm_mb(info)} MB of VTCM, and the {socs.name_of(npu.soc)} has {npu.vtcm_mb}"
    return Mismatch(what, f"compile it again with vtcm_mb={npu.vtcm_mb} (--vtcm-mb {npu.vtcm_mb})")


def release_mismatch(info: BinaryInfo, version: str) -> Mismatch | None:
    if release_of(info.build_id) <= release_of(version):
        return None
    what = f"it was compiled by QNN {info.build_id}, which is newer than this {version}"
    return Mismatch(what, "upgrade onnxruntime-qnn here, or compile it again with this release")


def load_advice(label: str, info: BinaryInfo, npu: Npu | None, version: str) -> str:
    """Say why a backend may have refused a binary, and what to do."""
    found = [*((soc_mismatch(info, npu), vtcm_mismatch(info, npu)) if npu else ()), release_mismatch(info, version)]
    if causes := [f"{mismatch.what}: {mismatch.advice}" for mismatch in found if mismatch]:
        return f"{label} does not suit this machine: {'; '.join(causes)}"
    # A device may give less than it reports, or say nothing.
    vtcm = f" If QNN complains of its {size} MB of VTCM, lower vtcm_mb." if (size := most_vtcm_mb(info)) else ""
    return (
        f"{label} was compiled by QNN {info.build_id} for SoC {socs.name_of(info.soc)}, and this is {version}.{vtcm} "
        "If it is undamaged, compile it again for this SoC and release"
    )
