/* A consumer built on the official dlpack.h, which also holds our declarations against it. */
#include <dlpack/dlpack.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "dlpack_abi.h"

#define SAME(ours, our_field, theirs, their_field) \
    _Static_assert(sizeof(ours) == sizeof(theirs) && offsetof(ours, our_field) == offsetof(theirs, their_field) && \
                       sizeof((ours *)0)->our_field == sizeof((theirs *)0)->their_field, \
                   #their_field)
SAME(dl_tensor, data, DLTensor, data);
SAME(dl_tensor, device_type, DLTensor, device.device_type);
SAME(dl_tensor, device_id, DLTensor, device.device_id);
SAME(dl_tensor, rank, DLTensor, ndim);
SAME(dl_tensor, code, DLTensor, dtype.code);
SAME(dl_tensor, bits, DLTensor, dtype.bits);
SAME(dl_tensor, lanes, DLTensor, dtype.lanes);
SAME(dl_tensor, shape, DLTensor, shape);
SAME(dl_tensor, strides, DLTensor, strides);
SAME(dl_tensor, byte_offset, DLTensor, byte_offset);
SAME(dl_legacy, tensor, DLManagedTensor, dl_tensor);
SAME(dl_legacy, owner, DLManagedTensor, manager_ctx);
SAME(dl_legacy, deleter, DLManagedTensor, deleter);
SAME(dl_versioned, major, DLManagedTensorVersioned, version.major);
SAME(dl_versioned, minor, DLManagedTensorVersioned, version.minor);
SAME(dl_versioned, owner, DLManagedTensorVersioned, manager_ctx);
SAME(dl_versioned, deleter, DLManagedTensorVersioned, deleter);
SAME(dl_versioned, flags, DLManagedTensorVersioned, flags);
SAME(dl_versioned, tensor, DLManagedTensorVersioned, dl_tensor);

#define EQUAL(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #theirs)
EQUAL(DL_MAJOR, DLPACK_MAJOR_VERSION);
EQUAL(DL_CPU, kDLCPU);
EQUAL(DL_INT, kDLInt);
EQUAL(DL_UINT, kDLUInt);
EQUAL(DL_FLOAT, kDLFloat);
EQUAL(DL_BFLOAT, kDLBfloat);
EQUAL(DL_COMPLEX, kDLComplex);
EQUAL(DL_BOOL, kDLBool);
EQUAL(DL_READ_ONLY, DLPACK_FLAG_BITMASK_READ_ONLY);
EQUAL(DL_IS_COPIED, DLPACK_FLAG_BITMASK_IS_COPIED);

int flags_of(DLManagedTensorVersioned *managed) { return (int)managed->flags; }
int first_stride_of(DLManagedTensorVersioned *managed) { return (int)managed->dl_tensor.strides[0]; }

static void *delete(void *managed) {
    ((DLManagedTensorVersioned *)managed)->deleter(managed);
    return NULL;
}

void delete_on_a_thread(void *managed) {
    pthread_t thread;
    pthread_create(&thread, NULL, delete, managed);
    pthread_join(thread, NULL);
}

static DLManagedTensorVersioned *kept;

static void delete_kept(void) {
    printf("read %d after exit\n", *(char *)kept->dl_tensor.data);
    delete(kept);
}

void delete_after_exit(void *managed) {
    kept = managed;
    atexit(delete_kept);
}
