/* Makes each kind of traced call. At each `pause_at` it prints a name, and waits for a line.
 *
 * With -DBY_DLSYM or -DBY_LOOK_UP it finds the calls as a binding or the CUDA runtime does.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TEXT(symbol) #symbol
#if defined BY_DLSYM
#define CALL(name) ((__typeof__(&name))dlsym(dlopen("libcuda.so.1", RTLD_NOW), TEXT(name)))
#elif defined BY_LOOK_UP
static void *look_up(const char *name) {
    __typeof__(&cuGetProcAddress) get = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
    void *found;
    get("cuGetProcAddress", (void **)&get, 12000, 0, NULL); /* the runtime asks for that, too */
    get(name, &found, CUDA_VERSION, BY_LOOK_UP, NULL);
    return found;
}
#define CALL(name) ((__typeof__(&name))look_up(#name))
#else
#define CALL(name) name
#endif

#define MIB (1 << 20)
#define OK(call) ((call) == CUDA_SUCCESS ? (void)0 : (puts("failed: " #call), exit(1)))

static void pause_at(const char *name) {
    puts(name);
    fflush(stdout);
    char newline;
    read(0, &newline, 1);
}

int main(void) {
    CUcontext primary, own;
    CUdeviceptr plain, pitched, ordered, pooled, managed;
    void *host, *mapped_host;
    size_t pitch;
    OK(CALL(cuDevicePrimaryCtxRetain)(&primary, 0));
    OK(CALL(cuCtxSetCurrent)(primary));
    OK(CALL(cuMemAlloc)(&plain, 1 * MIB));
    OK(CALL(cuMemAllocPitch)(&pitched, &pitch, 1000, 2048, 4));
    OK(CALL(cuMemAllocAsync)(&ordered, 4 * MIB, NULL));
    OK(CALL(cuMemAllocFromPoolAsync)(&pooled, 8 * MIB, NULL, NULL));
    OK(CALL(cuMemAllocManaged)(&managed, 16 * MIB, CU_MEM_ATTACH_GLOBAL));
    OK(CALL(cuMemAllocHost)(&host, 1 * MIB));
    OK(CALL(cuMemHostAlloc)(&mapped_host, 2 * MIB, 0));
    OK(CALL(cuMemHostRegister)((void *)plain, 4 * MIB, 0));
    OK(!CALL(cuMemFreeAsync)(ordered, (CUstream)0xbad));
    OK(!CALL(cuMemAlloc)(NULL, MIB));
    pause_at("allocated");
    OK(CALL(cuMemHostUnregister)((void *)plain));
    OK(CALL(cuMemFree)(plain));
    OK(CALL(cuMemFree)(pitched));
    OK(CALL(cuMemFreeAsync)(ordered, NULL));
    OK(CALL(cuMemFree)(pooled));
    OK(CALL(cuMemFree)(managed));
    OK(CALL(cuMemFreeHost)(host));
    OK(CALL(cuMemFreeHost)(mapped_host));
    pause_at("freed");

    CUarray flat, layered, sparse;
    CUmipmappedArray mipmap;
    CUDA_ARRAY3D_DESCRIPTOR shape = {1024, 512, 2, CU_AD_FORMAT_HALF, 1, CUDA_ARRAY3D_LAYERED};
    OK(CALL(cuArrayCreate)(&flat, &(CUDA_ARRAY_DESCRIPTOR){256, 256, CU_AD_FORMAT_FLOAT, 4}));
    OK(CALL(cuArray3DCreate)(&layered, &shape));
    shape.NumChannels = 2;
    OK(CALL(cuMipmappedArrayCreate)(&mipmap, &shape, 2));
    shape.Flags = CUDA_ARRAY3D_SPARSE;
    OK(CALL(cuArray3DCreate)(&sparse, &shape));
    pause_at("arrays");
    OK(CALL(cuArrayDestroy)(flat));
    OK(CALL(cuArrayDestroy)(layered));
    OK(CALL(cuArrayDestroy)(sparse));
    OK(CALL(cuMipmappedArrayDestroy)(mipmap));

    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {.location = {CU_MEM_LOCATION_TYPE_DEVICE, 1}};
    CUdeviceptr range = 1ul << 46;
    for (int piece = 0; piece < 3; piece++) {
        OK(CALL(cuMemCreate)(&handle, 2 * MIB, &properties, 0));
        OK(CALL(cuMemMap)(range + piece * 4 * MIB, 2 * MIB, 0, handle, 0));
        OK(CALL(cuMemRelease)(handle));
    }
    properties.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    OK(CALL(cuMemCreate)(&handle, 2 * MIB, &properties, 0));
    OK(CALL(cuMemRetainAllocationHandle)(&handle, (void *)handle));
    OK(CALL(cuMemRelease)(handle));
    pause_at("mapped");
    OK(CALL(cuMemRelease)(handle));
    OK(CALL(cuMemUnmap)(range, 10 * MIB));
    pause_at("unmapped");

    CUstream stream;
    CUgraphExec graph;
    CUmodule module;
    OK(CALL(cuMemAlloc)(&plain, 1 * MIB));
    OK(CALL(cuStreamCreate)(&stream, 0));
    OK(CALL(cuStreamDestroy)(stream));
    OK(CALL(cuCtxCreate)(&own, NULL, 0, 0));
    OK(CALL(cuStreamCreate)(&stream, 0));
    OK(CALL(cuStreamCreateWithPriority)(&stream, 0, -1));
    OK(CALL(cuGraphInstantiateWithFlags)(&graph, NULL, 0));
    OK(CALL(cuGraphExecDestroy)(graph));
    OK(CALL(cuGraphInstantiateWithFlags)(&graph, NULL, 0));
    OK(CALL(cuModuleLoadData)(&module, ""));
    OK(CALL(cuModuleUnload)(module));
    OK(CALL(cuModuleLoadData)(&module, ""));
    OK(CALL(cuMemAlloc)(&plain, 2 * MIB));
    OK(CALL(cuMemAllocAsync)(&ordered, 4 * MIB, NULL));
    pause_at("handles");
    OK(CALL(cuDevicePrimaryCtxReset)(0));
    pause_at("primary reset");
    OK(CALL(cuCtxDestroy)(own));
    OK(CALL(cuCtxSetCurrent)(primary));
    OK(CALL(cuMemAlloc)(&plain, 1 * MIB));
    OK(CALL(cuDevicePrimaryCtxRetain)(&primary, 0));
    OK(CALL(cuDevicePrimaryCtxRelease)(0));
    pause_at("context destroyed");
    OK(CALL(cuDevicePrimaryCtxRelease)(0));
    pause_at("primary released");
}
