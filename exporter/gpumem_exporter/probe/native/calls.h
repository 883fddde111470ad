/* The driver's calls that are traced. tests/native checks them against CUDA's own headers.
 *
 * A row is (symbol, name, since, action, detail). cuGetProcAddress gives `symbol` to a program that
 * asks for `name` with a version of `since` or later. `detail` is an `enum space`.
 */

/* These are also exported, for programs that are linked against libcuda. */
#define LINKED_CALLS(ROW)                                                                          \
    ROW(cuGetProcAddress, cuGetProcAddress, 11030, LOOK_UP, 0)                                     \
    ROW(cuGetProcAddress_v2, cuGetProcAddress, 12000, LOOK_UP, 0)                                  \
    ROW(cuMemAlloc_v2, cuMemAlloc, 3020, ALLOCATE, ADDRESSES)                                      \
    ROW(cuMemAllocPitch_v2, cuMemAllocPitch, 3020, ALLOCATE_PITCHED, ADDRESSES)                    \
    ROW(cuMemAllocManaged, cuMemAllocManaged, 6000, ALLOCATE_MANAGED, ADDRESSES)                   \
    ROW(cuMemFree_v2, cuMemFree, 3020, FREE, ADDRESSES)                                            \
    ROW(cuMemAllocAsync, cuMemAllocAsync, 11020, ALLOCATE_ORDERED, ADDRESSES)                      \
    ROW(cuMemAllocAsync_ptsz, cuMemAllocAsync, 11020, ALLOCATE_ORDERED, ADDRESSES)                 \
    ROW(cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync, 11020, ALLOCATE_ORDERED, ADDRESSES)      \
    ROW(cuMemAllocFromPoolAsync_ptsz, cuMemAllocFromPoolAsync, 11020, ALLOCATE_ORDERED, ADDRESSES) \
    ROW(cuMemFreeAsync, cuMemFreeAsync, 11020, FREE, ADDRESSES)                                    \
    ROW(cuMemFreeAsync_ptsz, cuMemFreeAsync, 11020, FREE, ADDRESSES)                               \
    ROW(cuMemAllocHost_v2, cuMemAllocHost, 3020, ALLOCATE_PINNED, ADDRESSES)                       \
    ROW(cuMemHostAlloc, cuMemHostAlloc, 2020, ALLOCATE_PINNED, ADDRESSES)                          \
    ROW(cuMemFreeHost, cuMemFreeHost, 2000, FREE, ADDRESSES)                                       \
    ROW(cuMemHostRegister_v2, cuMemHostRegister, 4000, REGISTER, REGISTERED)                       \
    ROW(cuMemHostUnregister, cuMemHostUnregister, 4000, FREE, REGISTERED)                          \
    ROW(cuMemCreate, cuMemCreate, 10020, ALLOCATE_PHYSICAL, PHYSICAL)                              \
    ROW(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, 11000, RETAIN, PHYSICAL)         \
    ROW(cuMemRelease, cuMemRelease, 10020, FREE, PHYSICAL)                                         \
    ROW(cuMemMap, cuMemMap, 10020, MAP, MAPPINGS)                                                  \
    ROW(cuMemUnmap, cuMemUnmap, 10020, UNMAP, MAPPINGS)                                            \
    ROW(cuArrayCreate_v2, cuArrayCreate, 3020, ALLOCATE_ARRAY, ARRAYS)                             \
    ROW(cuArray3DCreate_v2, cuArray3DCreate, 3020, ALLOCATE_3D_ARRAY, ARRAYS)                      \
    ROW(cuArrayDestroy, cuArrayDestroy, 2000, FREE, ARRAYS)                                        \
    ROW(cuMipmappedArrayCreate, cuMipmappedArrayCreate, 5000, ALLOCATE_MIPMAP, ARRAYS)             \
    ROW(cuMipmappedArrayDestroy, cuMipmappedArrayDestroy, 5000, FREE, ARRAYS)                      \
    ROW(cuStreamCreate, cuStreamCreate, 2000, CREATE, STREAMS)                                     \
    ROW(cuStreamCreateWithPriority, cuStreamCreateWithPriority, 5050, CREATE, STREAMS)             \
    ROW(cuStreamDestroy_v2, cuStreamDestroy, 2000, FREE, STREAMS)                                  \
    ROW(cuCtxCreate_v2, cuCtxCreate, 3020, CREATE, CONTEXTS)                                       \
    ROW(cuCtxCreate_v3, cuCtxCreate, 11040, CREATE, CONTEXTS)                                      \
    ROW(cuCtxCreate_v4, cuCtxCreate, 12050, CREATE, CONTEXTS)                                      \
    ROW(cuCtxDestroy_v2, cuCtxDestroy, 2000, FREE, CONTEXTS)                                       \
    ROW(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, 7000, START, 0)                        \
    ROW(cuDevicePrimaryCtxRelease_v2, cuDevicePrimaryCtxRelease, 7000, RELEASE_PRIMARY, 0)         \
    ROW(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 7000, RESET_PRIMARY, 0)               \
    ROW(cuGraphInstantiate_v2, cuGraphInstantiate, 10000, CREATE, GRAPHS)                          \
    ROW(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, 11040, CREATE, GRAPHS)           \
    ROW(cuGraphInstantiateWithParams, cuGraphInstantiateWithParams, 12000, CREATE, GRAPHS)         \
    ROW(cuGraphInstantiateWithParams_ptsz, cuGraphInstantiateWithParams, 12000, CREATE, GRAPHS)    \
    ROW(cuGraphExecDestroy, cuGraphExecDestroy, 10000, FREE, GRAPHS)                               \
    ROW(cuModuleLoad, cuModuleLoad, 2000, CREATE, MODULES)                                         \
    ROW(cuModuleLoadData, cuModuleLoadData, 2000, CREATE, MODULES)                                 \
    ROW(cuModuleLoadDataEx, cuModuleLoadDataEx, 2010, CREATE, MODULES)                             \
    ROW(cuModuleLoadFatBinary, cuModuleLoadFatBinary, 2000, CREATE, MODULES)                       \
    ROW(cuModuleUnload, cuModuleUnload, 2000, FREE, MODULES)                                       \
    /* The older forms of calls that end something, which old bindings still ask for by symbol. */ \
    ROW(cuStreamDestroy, cuStreamDestroy, 2000, FREE, STREAMS)                                     \
    ROW(cuCtxDestroy, cuCtxDestroy, 2000, FREE, CONTEXTS)                                          \
    ROW(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease, 7000, RELEASE_PRIMARY, 0)            \
    ROW(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 7000, RESET_PRIMARY, 0)

/* Programs test for a driver by a weak reference to cuInit, so that is not exported. */
#define ALL_CALLS(ROW)                                                                             \
    LINKED_CALLS(ROW)                                                                              \
    ROW(cuInit, cuInit, 2000, START, 0)
