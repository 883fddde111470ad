/* solver MODE CYCLES: builds and tears down a set-up ten times a second. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1ul << 20)
#define FUNCTION __attribute__((noinline))

FUNCTION CUdeviceptr grab(size_t bytes) {
    CUdeviceptr address;
    if (cuMemAlloc(&address, bytes))
        exit(1);
    return address;
}

static inline __attribute__((always_inline)) CUdeviceptr managed_malloc(size_t bytes) {
    CUdeviceptr address;
    cuMemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL);
    return address;
}

FUNCTION CUdeviceptr build_setup(const char *mode, int cycle) {
    CUdeviceptr vectors = grab(200 * MIB);
    CUstream stream;
    void *host;
    if (!strcmp(mode, "leak"))
        grab(24 * MIB); /* LEAK */
    if (!strcmp(mode, "managed"))
        managed_malloc(24 * MIB); /* MANAGED */
    if (!strcmp(mode, "pool") && cycle < 30)
        grab(25 * MIB); /* POOL */
    if (!strcmp(mode, "streams"))
        cuStreamCreate(&stream, 0); /* STREAMS */
    if (!strcmp(mode, "pinned"))
        cuMemAllocHost(&host, 26 * MIB); /* PINNED */
    if (!strcmp(mode, "fatal"))
        grab(900 * MIB); /* FATAL */
    if (!strcmp(mode, "huge") && cycle == 3)
        grab(200000 * MIB); /* HUGE */
    if (!strcmp(mode, "huge_later") && cycle == 50)
        grab(200000 * MIB);
    if (!strcmp(mode, "negative") && cycle == 3)
        grab(-cycle); /* NEGATIVE */
    if (!strcmp(mode, "huge_pinned") && cycle == 3 && cuMemAllocHost(&host, 100000 * MIB))
        exit(1);
    if (!strcmp(mode, "probing") && !cycle && cuMemAlloc(&vectors, 100000 * MIB))
        grab(MIB);
    return vectors;
}

int main(int count, char **words) {
    CUcontext context;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    for (int cycle = 0; cycle < atoi(words[2]); cycle++) {
        CUdeviceptr vectors = build_setup(words[1], cycle); /* CALLER */
        usleep(80000);
        cuMemFree(vectors);
        usleep(20000);
    }
    cuDevicePrimaryCtxRelease(0);
}
