"""Our own declarations of the QNN layouts and numbers that we use, for 64-bit targets.

`tests/test_abi.py` pins the offsets. Structs that we fill are padded with zeros, because their unions
grow between releases.
"""

from typing import Any

import cffi

ffi: Any = cffi.FFI()
ffi.cdef("""
typedef uint64_t status;
typedef void *handle;

typedef struct { float scale; int32_t offset; } scale_offset;
typedef struct {
    uint32_t definition, encoding;
    union {
        scale_offset whole;
        struct { int32_t axis; uint32_t count; scale_offset *pairs; } by_axis;
        struct { uint32_t bits; scale_offset pair; } narrow;
        struct { uint32_t bits; int32_t axis; uint32_t count; float *scales; int32_t *offsets; } narrow_by_axis;
    };
} quantization;

typedef struct {
    uint32_t version, padding;
    uint32_t id;
    const char *name;
    uint32_t role, format, data_type;
    quantization quantization;
    uint32_t rank;
    uint32_t *dimensions;
    uint32_t memory_type;
    void *memory;  /* a client buffer's address, or a handle */
    uint32_t nbytes, more_padding;
    uint8_t *is_dynamic;
    uint32_t sparsity[4];
} tensor;

typedef struct { uint32_t data_type, padding; char value[8]; } scalar;
typedef struct { uint32_t is_tensor; const char *name; union { scalar scalar; tensor tensor; }; } parameter;
typedef struct {
    uint32_t version;
    const char *name, *package, *type;
    uint32_t parameter_count; parameter *parameters;
    uint32_t input_count; tensor *inputs;
    uint32_t output_count; tensor *outputs;
} op_config;

typedef struct { uint32_t type; uint64_t region_nbytes; int32_t fd; uint64_t offset; } htp_memory;
typedef struct {
    uint32_t rank; uint32_t *dimensions; const char *shape_config;
    uint32_t data_type, memory_type;
    htp_memory *custom; void *padding;
} memory_descriptor;

typedef struct { uint32_t option; void *value; uint64_t padding[8]; } config;
typedef struct { uint32_t option, soc_at_4, soc_at_8, padding[16]; } htp_device_option;
typedef struct {
    uint32_t option;
    union { uint8_t enabled; struct { handle first; uint64_t spill_fill_nbytes; } group; uint64_t padding[8]; };
} htp_context_option;
typedef struct {
    uint32_t option;
    union { uint32_t number; struct { uint32_t kind; float level; } optimization; uint64_t padding[16]; };
} htp_graph_option;

typedef struct { uint32_t set, least, target, most; } voltage_vote;
typedef struct {
    uint32_t option, client;
    uint32_t set_dcvs, dcvs, mode, set_sleep_latency, sleep_latency, set_sleep_disabled, sleep_disabled;
    voltage_vote bus, core;
    uint32_t padding[32];
} htp_power_option;
typedef struct {
    uint32_t type;
    status (*create_client)(uint32_t, uint32_t, uint32_t *);
    status (*destroy_client)(uint32_t);
    status (*vote)(uint32_t, htp_power_option **);
} htp_infrastructure;

typedef struct { uint32_t type; size_t vtcm_mb; uint32_t soc; } htp_device_details;
typedef struct {
    uint32_t version, padding, id, type, core_count; void *cores; htp_device_details *details;
} device_info;
typedef struct { uint32_t version, padding, device_count; device_info *devices; } platform_info;

typedef struct { uint32_t type, unit; uint64_t value; const char *name; } profile_event;

typedef struct { uint32_t version; uint64_t spill_fill_nbytes; uint32_t vtcm, optimization; } htp_graph_blob;
typedef struct { uint64_t first_part[5], version, other_sizes[7], shared_weights_nbytes; } htp_graph_blob_v2;
typedef struct { uint32_t version, padding, graph_index; uint64_t spill_fill_nbytes; } htp_hardware_blob;
typedef struct {
    uint32_t version;
    const char *name;
    uint32_t input_count; tensor *inputs;
    uint32_t output_count; tensor *outputs;
    uint32_t updatable_count; tensor *updatable;  /* from version 2 */
    uint32_t blob_nbytes; htp_graph_blob *blob;   /* from version 3 */
    uint32_t op_range[2];
} graph_info;
typedef struct {  /* also version 2, which only appends */
    uint32_t version, padding, backend_id;
    const char *build_id; uint32_t api_versions[6];
    const char *soc_version; uint32_t blob_versions[6];
    uint32_t hardware_blob_nbytes; htp_hardware_blob *hardware_blob;
    uint64_t context_nbytes;
    uint32_t tensor_count; tensor *tensors;
    uint32_t graph_count; graph_info *graphs;
} binary_info_v1;
typedef struct {
    uint32_t version, padding, backend_id;
    const char *build_id; uint32_t api_versions[6];
    const char *soc_version; uint32_t blob_version[3];
    uint64_t context_nbytes;
    uint32_t tensor_count; tensor *tensors;
    uint32_t graph_count; graph_info *graphs;
    void *platform; uint32_t metadata_nbytes; void *metadata;
    uint32_t soc;
} binary_info_v3;

typedef struct {
    uint32_t backend_id; const char *name; uint32_t core_version[3], backend_version[3];
    status (*propertyHasCapability)(uint32_t);
    status (*backendCreate)(handle, config **, handle *);
    void *slots_2_to_3[2];
    status (*backendGetBuildId)(const char **);
    void *slots_5_to_6[2];
    status (*backendValidateOpConfig)(handle, op_config);
    status (*backendFree)(handle);
    status (*contextCreate)(handle, handle, config **, handle *);
    void *slot_10;
    status (*contextGetBinarySize)(handle, uint64_t *);
    status (*contextGetBinary)(handle, void *, uint64_t, uint64_t *);
    status (*contextCreateFromBinary)(handle, handle, config **, void *, uint64_t, handle *, handle);
    status (*contextFree)(handle, handle);
    status (*graphCreate)(handle, const char *, config **, handle *);
    void *slots_16_to_17[2];
    status (*graphAddNode)(handle, op_config);
    status (*graphFinalize)(handle, handle, handle);
    status (*graphRetrieve)(handle, const char *, handle *);
    status (*graphExecute)(handle, tensor *, uint32_t, tensor *, uint32_t, handle, handle);
    void *slots_22_to_23[2];
    status (*tensorCreateGraphTensor)(handle, tensor *);
    status (*logCreate)(void *, uint32_t, handle *);
    void *slot_26;
    status (*logFree)(handle);
    status (*profileCreate)(handle, uint32_t, handle *);
    void *slot_29;
    status (*profileGetEvents)(handle, uint64_t **, uint32_t *);
    status (*profileGetSubEvents)(uint64_t, uint64_t **, uint32_t *);
    status (*profileGetEventData)(uint64_t, profile_event *);
    void *slot_33;
    status (*profileFree)(handle);
    status (*memRegister)(handle, memory_descriptor *, uint32_t, handle *);
    status (*memDeRegister)(handle *, uint32_t);
    status (*deviceGetPlatformInfo)(handle, platform_info **);
    status (*deviceFreePlatformInfo)(handle, platform_info *);
    status (*deviceGetInfrastructure)(htp_infrastructure **);
    status (*deviceCreate)(handle, config **, handle *);
    void *slots_41_to_42[2];
    status (*deviceFree)(handle);
} backend_interface;

typedef struct {
    uint32_t backend_id; const char *name; uint32_t version[3];
    status (*systemContextCreate)(handle *);
    status (*systemContextGetBinaryInfo)(handle, void *, uint64_t, void **, uint64_t *);
    void *slot_2;
    status (*systemContextFree)(handle);
} system_interface;

status QnnInterface_getProviders(backend_interface ***, uint32_t *);
status QnnSystemInterface_getProviders(system_interface ***, uint32_t *);

/* Ours, in _native/sim.c. */
typedef struct {
    uint64_t copied_bytes, register_calls, registrations, deregistrations, live_handles, mapped_fds, executions,
             handles_left_at_context_free;
} sim_counters;
const char *qnn_sim_wrap(const char *);
void qnn_sim_read_counters(sim_counters *);
void qnn_sim_refuse_mapping(uint64_t);
""")

CORE_API_MAJOR = 2
HTP_BACKEND_ID = 6

INPUT, OUTPUT, INTERMEDIATE, STATIC, ABSENT = 0, 1, 3, 4, 5
RAW_MEMORY, HANDLE_MEMORY = 0, 1
CUSTOM_DESCRIPTOR, HTP_SHARED_BUFFER = 2, 1

DEFINED, UNDEFINED = 1, 0x7FFFFFFF
WHOLE, BY_AXIS, NARROW, NARROW_BY_AXIS = 0, 1, 2, 3

CAN_ENABLE_GRAPHS, CAN_TAKE_HANDLES, CAN_TAKE_CUSTOM_MEMORY = 206, 502, 1103

CUSTOM_OPTION, ENABLE_GRAPHS_OPTION = 0, 5
HTP_SOC_OPTION = 0
HTP_WEIGHT_SHARING_OPTION, HTP_GROUP_OPTION = 1, 2
HTP_OPTIMIZATION_OPTION, HTP_VTCM_OPTION = 1, 3
HTP_FINALIZE_LEVEL = 3

LOG_WARNINGS = 2
BASIC_PROFILE, MICROSECONDS, BYTES = 1, 1, 2

NOT_SUPPORTED, OUT_OF_MEMORY, DSP_RESTARTED, BAD_CONTEXT_OPTION, MAPPING_FAILED = 1000, 1002, 1007, 5010, 8003


def text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace")) if pointer else ""


def address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


class Structs:
    """Makes structs and keeps them alive, with all that they point to, for as long as it lives itself."""

    def __init__(self) -> None:
        self._alive: list[Any] = []

    def keep(self, value: Any) -> Any:
        self._alive.append(value)
        return value

    def new(self, c_type: str, contents: Any = None) -> Any:
        return self.keep(ffi.new(c_type, contents))

    def string(self, value: str) -> Any:
        return self.new("char[]", value.encode())

    def custom_option(self, c_type: str, contents: dict[str, Any]) -> Any:
        return self.new("config *", {"option": CUSTOM_OPTION, "value": self.new(f"{c_type} *", contents)})

    def option_list(self, options: list[Any]) -> Any:
        return self.new("config *[]", [*options, ffi.NULL]) if options else ffi.NULL
