"""Translates onnxruntime's session, provider and run options into ours, and lists those that are ignored."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._qnn import power
from .._storage.atomic import PathLike

QNN, CPU = "QNNExecutionProvider", "CPUExecutionProvider"

# Provider options with the values that ask for what happens here in any case.
_ALWAYS_HONOURED = {
    "device_id": ("0",),
    "enable_htp_fp16_precision": ("1",),
    "enable_htp_shared_memory_allocator": ("1",),
    "htp_arch": ("0",),
    "htp_graph_finalization_optimization_mode": ("0",),
    "offload_graph_io_quantization": ("0",),
    "profiling_level": ("off",),
    "soc_model": ("0",),
    "vtcm_mb": ("0",),
}
_COMPILE_OPTIONS = {"vtcm_mb": "vtcm_mb", "htp_graph_finalization_optimization_mode": "optimization"}

# onnxruntime answers for a key that it is asked about, but cannot list those that were set.
_PROVIDER_KEYS = """
    backend_path backend_type htp_performance_mode dump_json_qnn_graph dump_qnn_ir_dlc enable_htp_spill_fill_buffer
    enable_vtcm_backup_buffer_sharing htp_bf16_enable op_packages profiling_file_path qnn_context_priority
    qnn_saver_path rpc_control_latency
""".split()  # noqa: SIM905
_SESSION_KEYS = """
    ep.context_embed_mode ep.context_model_external_initializers_file_name ep.context_node_name_prefix
    ep.share_ep_contexts ep.stop_share_ep_contexts mlas.enable_gemm_fastmath_arm64_bfloat16
    optimization.disable_specified_optimizers optimization.enable_gelu_approximation session.disable_double_qdq_remover
    session.disable_model_compile session.disable_prepacking session.disable_quant_qdq session.dynamic_block_base
    session.enable_quant_qdq_cleanup session.inter_op.allow_spinning session.intra_op.allow_spinning
    session.intra_op_thread_affinities session.load_model_format
    session.qdqisint8allowed session.save_model_format session.set_denormal_as_zero
    session.strict_shape_type_inference session.use_env_allocators session.use_ort_model_bytes_directly
""".split()  # noqa: SIM905
_RUN_KEYS = """
    qnn.perf_mode qnn.htp_perf_mode qnn.htp_perf_mode_post_run qnn.lora_config qnn.rpc_control_latency
    memory.enable_memory_arena_shrinkage
""".split()  # noqa: SIM905
_SESSION_FIELDS = """
    enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse execution_mode execution_order graph_optimization_level
    inter_op_num_threads intra_op_num_threads log_verbosity_level optimized_model_filepath use_deterministic_compute
""".split()  # noqa: SIM905
_WARNING_LEVEL, _FATAL_LEVEL = 2, 4


@dataclasses.dataclass
class Settings:
    backend: PathLike = "htp"
    soc: str | int | None = None
    compile_options: dict[str, int] = dataclasses.field(default_factory=dict)
    performance: str | None = None
    priority: str | None = None
    cpu_fallback: bool = True
    # Where to write the compiled model, or '' for beside the source.
    context_path: str | None = None
    # For a model given as bytes, the folders of its context binaries and of its external data.
    context_folder: Path | None = None
    data_folder: Path | None = None
    # Whether a model that QNN fails to compile runs on the CPU, if `cpu_fallback` allows that.
    survives_failure: bool = True
    profile_prefix: str | None = None
    honoured_provider_options: dict[str, str] = dataclasses.field(default_factory=dict)
    ignored: list[str] = dataclasses.field(default_factory=list)

    def _apply_provider_option(self, key: str, value: str) -> bool:
        if value in _ALWAYS_HONOURED.get(key, ()):
            return True
        if key in ("backend_path", "backend_type"):
            # Scripts name the library for one system, as QnnHtp.dll, or by a path on another machine.
            is_htp = "qnnhtp." in value.lower() and not os.path.isfile(value)
            self.backend = "htp" if is_htp else value
        elif key == "soc_model":
            self.soc = value
        elif key in _COMPILE_OPTIONS and value.isdecimal():
            self.compile_options[_COMPILE_OPTIONS[key]] = int(value)
        elif key == "htp_performance_mode" and value.lower() in power.MODES:
            self.performance = value.lower()
        elif key == "qnn_context_priority" and value.lower() in power.PRIORITIES:
            self.priority = value.lower()
        else:
            return False
        return True

    def apply_provider(self, name: str, options: Mapping[str, Any]) -> None:
        if name not in (QNN, CPU):
            self.ignored.append(f"provider {name}")
            return
        for key, value in options.items():
            if name == QNN and self._apply_provider_option(key, str(value)):
                self.honoured_provider_options[key] = str(value)
            else:
                self.ignored.append(f"{key}={value}")

    def apply_session_options(self, options: Any) -> None:
        import onnxruntime

        if not isinstance(options, onnxruntime.SessionOptions):
            raise TypeError(f"sess_options must be an onnxruntime.SessionOptions, not a {type(options).__name__}")
        plain, entry = onnxruntime.SessionOptions(), options.get_session_config_entry
        self.ignored += [
            f"{field}={value}"
            for field in _SESSION_FIELDS
            if (value := getattr(options, field)) != getattr(plain, field)
        ]
        self.ignored += _ignored_log_level(options)
        self.ignored += [f"{key}={value}" for key, value in _entries(entry, _SESSION_KEYS).items()]
        # `add_provider_for_devices` leaves the provider's options here.
        self.apply_provider(QNN, _entries(entry, [*_ALWAYS_HONOURED, *_PROVIDER_KEYS], f"ep.{QNN.lower()}."))
        self.cpu_fallback = "1" not in _entries(entry, ["session.disable_cpu_ep_fallback"]).values()
        context = _entries(entry, ["enable", "file_path"], "ep.context_")
        self.context_path = context.get("file_path", "") if context.get("enable") == "1" else None
        if path := context.get("file_path"):
            self.context_folder = Path(path).absolute().parent
        for folder in _entries(entry, ["session.model_external_initializers_file_folder_path"]).values():
            self.data_folder = Path(folder).absolute()
        self.profile_prefix = options.profile_file_prefix if options.enable_profiling else None


def _entries(get: Any, keys: Sequence[str], prefix: str = "") -> dict[str, str]:
    found = {}
    for key in keys:
        try:
            found[key] = get(prefix + key)
        except RuntimeError:
            continue  # It was not set.
    return found


def _ignored_log_level(options: Any) -> list[str]:
    level = options.log_severity_level
    return [f"log_severity_level={level}"] if 0 <= level < _WARNING_LEVEL else []


def _providers(providers: Any, provider_options: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list, not {providers!r}")
    if provider_options and (not isinstance(provider_options, Sequence) or len(provider_options) != len(providers)):
        raise ValueError("provider_options must be a list with one dict for each of the providers")
    for position, provider in enumerate(providers):
        if isinstance(provider, str):
            provider = (provider, provider_options[position] if provider_options else {})
        elif provider_options:
            raise ValueError("give a provider's options in providers or in provider_options, not in both")
        match provider:
            case (str(name), Mapping() as options):
                yield name, options
            case _:
                raise ValueError(f"a provider is a name, with or without a dict of options, unlike {provider!r}")


def settings_from(sess_options: Any, providers: Any, provider_options: Any, keywords: Mapping[str, Any]) -> Settings:
    settings = Settings()
    if sess_options is not None:
        settings.apply_session_options(sess_options)
    chosen = dict(_providers(providers or [], provider_options))
    for name, options in chosen.items():
        settings.apply_provider(name, options)
    if next(iter(chosen), QNN) == CPU:
        settings.ignored.append(f"{CPU} as the first provider (the NPU comes first)")
    settings.survives_failure = bool(int(keywords.get("enable_fallback", True)))
    settings.ignored += [f"{key}={value}" for key, value in keywords.items() if key != "enable_fallback"]
    return settings


def refuse_unknown_providers(providers: Any, provider_options: Any) -> None:
    import onnxruntime

    for name, _ in _providers(providers or [], provider_options):
        if name not in (QNN, *onnxruntime.get_all_providers()):
            raise RuntimeError(f"Unknown Provider Type: {name}. A session runs on {QNN} and {CPU}")


@functools.cache
def _session_without_inputs() -> Any:
    import onnxruntime

    from .._onnx import probes

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_LEVEL
    return onnxruntime.InferenceSession(probes.without_inputs(), options, [CPU], enable_fallback=False)


def _refuse_adapters(options: Any) -> list[str]:
    """Raise if a `RunOptions` has an active adapter, or describe why that cannot be told.

    It has no getter for them. But a run feeds an adapter's parameters as inputs, which a model without inputs refuses.
    """
    session = _session_without_inputs()
    try:
        session.run(None, {}, options)
    except Exception as error:  # onnxruntime's exceptions have no common base class.
        if "Invalid input name" not in str(error):
            return [f"any active adapter (onnxruntime refuses these run options: {error})"]
        raise ValueError(
            "run_options has an active adapter, which cannot be applied, as weights are compiled in. Merge it into "
            "the model, or remove the initializers that it overrides and pass its parameters in the feed"
        ) from error
    return []


def ignored_run_options(options: Any) -> list[str]:
    """Describe the run options that are ignored, and raise for those that a run cannot go on without."""
    if options.terminate:
        raise RuntimeError("the run was not started, because run_options.terminate is set")
    entries = _entries(options.get_run_config_entry, _RUN_KEYS)
    ignored = [*_ignored_log_level(options), *(f"{key}={value}" for key, value in entries.items())]
    return ignored + _refuse_adapters(options)
