/* A stand-in for libcuda, compiled against CUDA's own header. Its memory is only numbers.
 *
 * It has one card of 80 GiB for each of two devices, and reuses a freed address at once.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define CARD_BYTES (UINT64_C(80) << 30)
#define SLOTS (1 << 20)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t sizes[SLOTS], used;
static uint32_t free_slots[SLOTS], free_count, slots_used;
static int primary_references;
static __thread uintptr_t current;
#define PRIMARY(device) ((uintptr_t)0x100 + (device))

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void give_lock(void) { pthread_mutex_unlock(&lock); }
__attribute__((constructor)) static void start(void) { pthread_atfork(take_lock, give_lock, give_lock); }

static CUresult take(void *handle, uint64_t bytes) {
    if (!handle || bytes >> 63)
        return CUDA_ERROR_INVALID_VALUE;
    take_lock();
    int fits = used + bytes <= CARD_BYTES;
    if (fits) {
        uint32_t slot = free_count ? free_slots[--free_count] : ++slots_used;
        sizes[slot] = bytes + 1;
        used += bytes;
        *(uint64_t *)handle = (uint64_t)slot << 24;
    }
    give_lock();
    return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult give(uint64_t handle) {
    uint64_t slot = handle >> 24;
    take_lock();
    int is_known = slot < SLOTS && sizes[slot];
    if (is_known) {
        used -= sizes[slot] - 1;
        sizes[slot] = 0;
        free_slots[free_count++] = slot;
    }
    give_lock();
    return is_known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

#define GIVE(handle) give((uint64_t)(handle))
#define REFUSING_STREAM ((CUstream)0xbad)

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)current; return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { current = (uintptr_t)context; return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) {
    if (!current)
        return CUDA_ERROR_INVALID_CONTEXT;
    *device = current == PRIMARY(1);
    return CUDA_SUCCESS;
}
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { memset(uuid, 0xa0 + device, 16); return CUDA_SUCCESS; }
CUresult cuMemGetInfo(size_t *free, size_t *total) {
    take_lock();
    *free = CARD_BYTES - used;
    give_lock();
    *total = CARD_BYTES;
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    __atomic_add_fetch(&primary_references, 1, __ATOMIC_SEQ_CST);
    *context = (CUcontext)PRIMARY(device);
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { __atomic_sub_fetch(&primary_references, 1, __ATOMIC_SEQ_CST); return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxReset(CUdevice device) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *active = __atomic_load_n(&primary_references, __ATOMIC_SEQ_CST) > 0;
    return CUDA_SUCCESS;
}
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
    return take(context, 0) ?: cuCtxSetCurrent(*context);
}
CUresult cuCtxDestroy(CUcontext context) { return GIVE(context); }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) { return take(address, bytes); }
CUresult cuMemAllocPitch(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element) {
    *pitch = (width + 511) / 512 * 512;
    return take(address, *pitch * height);
}
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) { return take(address, bytes); }
CUresult cuMemFree(CUdeviceptr address) { return GIVE(address); }
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) { return take(address, bytes); }
CUresult cuMemAllocAsync_ptsz(CUdeviceptr *address, size_t bytes, CUstream stream) { return take(address, bytes); }
CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream) { return take(address, bytes); }
CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream) { return take(address, bytes); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return stream == REFUSING_STREAM ? CUDA_ERROR_INVALID_HANDLE : GIVE(address); }
CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) { return cuMemFreeAsync(address, stream); }
CUresult cuMemAllocHost(void **address, size_t bytes) { return take(address, bytes); }
CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) { return take(address, bytes); }
CUresult cuMemFreeHost(void *address) { return GIVE(address); }
CUresult cuMemHostRegister(void *address, size_t bytes, unsigned flags) { return CUDA_SUCCESS; }
CUresult cuMemHostUnregister(void *address) { return CUDA_SUCCESS; }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties, unsigned long long flags) { return take(handle, bytes); }
/* Tests pass the handle in place of an address within its mapping. */
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) { *handle = (uintptr_t)address; return CUDA_SUCCESS; }
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { GIVE(handle); return CUDA_SUCCESS; }
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) { return CUDA_SUCCESS; }
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) { return CUDA_SUCCESS; }

CUresult cuArrayCreate(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *shape) { return take(array, 0); }
CUresult cuArray3DCreate(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape) { return take(array, 0); }
CUresult cuArrayDestroy(CUarray array) { return GIVE(array); }
CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) { return take(array, 0); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return GIVE(array); }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return take(stream, 0); }
CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) { return priority == -1 ? take(stream, 0) : CUDA_ERROR_INVALID_VALUE; }
CUresult cuStreamDestroy(CUstream stream) { return GIVE(stream); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) { return take(made, 0); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return GIVE(graph); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return take(module, 0); }
CUresult cuModuleUnload(CUmodule module) { return GIVE(module); }

/* Gives a call's newest form. dlvsym, unlike dlsym, is not wrapped, as the driver's table is not. */
CUresult cuGetProcAddress(const char *name, void **found, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
    const char *suffixes[] = {flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM ? "_ptsz" : "_v4", "_v4", "_v2", ""};
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    char symbol[100];
    *found = NULL;
    for (int at = 0; at < 4 && !*found; at++) {
        snprintf(symbol, sizeof symbol, "%s%s", name, suffixes[at]);
        *found = dlvsym(self, symbol, "libcuda.so.1");
    }
    return *found ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
