/* A library for Python programs to call. Its static function has no name once it is stripped. */
#include <cuda.h>

__attribute__((noinline)) static int keep(size_t bytes) {
    CUcontext context;
    CUdeviceptr address;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    return cuMemAlloc(&address, bytes) != 0; /* LEAK */
}

int fit_model(size_t bytes) { return 2 * keep(bytes); }
