/* A QNN backend library with no functions of its own: it offers whichever table was last put here.
   onnxruntime's converter takes its backend only as a path, and this is how it gets ours (context_writer.py). */

#include "qnn_abi.h"

static const void *offered;

EXPORT void qnn_relay_offer(const void *table) { offered = table; }

EXPORT qnn_status QnnInterface_getProviders(const void ***list, uint32_t *count) {
    *list = &offered;
    *count = offered != 0;
    return 0;
}
