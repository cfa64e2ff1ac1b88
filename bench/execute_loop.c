/* The floor for a run: QNN's execute call in a bare loop. */
#include "../qnn_exec/_native/qnn_abi.h"

qnn_status execute_loop(qnn_execute execute, void *graph, qnn_tensor *tensors, uint32_t inputs, uint32_t outputs,
                        uint32_t turns) {
    qnn_status failures = 0;
    while (turns--) failures |= execute(graph, tensors, inputs, tensors + inputs, outputs, NULL, NULL);
    return failures;
}
