// cases NAME: one native program for each kind of allocation. A comment with its name marks its site.
#include <cuda.h>
#include <cuda_runtime.h>
#include <thrust/device_vector.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>

constexpr size_t MIB = 1 << 20;
#define CHECK(call) if (int error = (call)) { fprintf(stderr, "%s: error %d\n", #call, error); exit(1); }

__global__ void touch(float *values) { values[threadIdx.x] = 1; }

// Keeps freed blocks by size, as a solver's own pool does.
struct Pool {
    std::multimap<size_t, void *> idle;
    void *take(size_t bytes) {
        void *block;
        auto found = idle.find(bytes);
        if (found == idle.end()) {
            CHECK(cudaMalloc(&block, bytes));
            return block;
        }
        block = found->second;
        idle.erase(found);
        return block;
    }
} pool;

template <class T> struct Field {
    T *values;
    explicit Field(size_t count) { CHECK(cudaMalloc(&values, count * sizeof(T))); }
};

void grow_mapping(int cycle) {
    static CUdeviceptr range;
    CUmemAllocationProp properties = {};
    CUmemGenericAllocationHandle handle;
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    if (!range) CHECK(cuMemAddressReserve(&range, 4096 * MIB, 0, 0, 0));
    CHECK(cuMemCreate(&handle, 8 * MIB, &properties, 0));  // virtual
    CHECK(cuMemMap(range + cycle * 8 * MIB, 8 * MIB, 0, handle, 0));
    CHECK(cuMemRelease(handle));
}

void capture_graph(float *values, cudaStream_t stream) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    void *scratch;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cudaMallocAsync(&scratch, MIB, stream));
    for (int node = 0; node < 1000; node++) touch<<<1, 32, 0, stream>>>(values);
    CHECK(cudaFreeAsync(scratch, stream));
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph, 0));  // graphs
    CHECK(cudaGraphLaunch(executable, stream));
    CHECK(cudaGraphDestroy(graph));
}

void step(const std::string &name, int cycle, float *values, cudaStream_t stream) {
    void *block;
    size_t pitch;
    cudaArray_t array;
    cudaStream_t extra;
    CUdeviceptr address;
    CUcontext context;
    auto format = cudaCreateChannelDesc<float>();
    if (name == "pitched") CHECK(cudaMallocPitch(&block, &pitch, 4000, 2048));  // pitched
    if (name == "ordered") CHECK(cudaMallocAsync(&block, 8 * MIB, stream));  // ordered
    if (name == "arrays") CHECK(cudaMallocArray(&array, &format, 2048, 1024));  // arrays
    if (name == "pinned") CHECK(cudaMallocHost(&block, 8 * MIB));  // pinned
    if (name == "linked") CHECK(cuMemAlloc(&address, 8 * MIB));  // linked
    if (name == "thrust") new thrust::device_vector<float>(2 * MIB);  // thrust
    if (name == "virtual") grow_mapping(cycle);
    if (name == "graphs") capture_graph(values, stream);
    if (name == "threads") std::thread([&] { CHECK(cudaMalloc(&block, 8 * MIB)); }).join();  // threads
    for (int count = 0; name == "streams" && count < 16; count++)
        CHECK(cudaStreamCreate(&extra));  // streams
    if (name == "contexts" && cycle % 10 == 0) {
        CHECK(cuCtxCreate(&context, nullptr, 0, 0));  // contexts
        CHECK(cuCtxPopCurrent(&context));
    }
    if (name == "huge" && cycle == 5) CHECK(cudaMalloc(&block, 300000 * MIB));  // huge
    if (name == "negative" && cycle == 5) CHECK(cudaMalloc(&block, -cycle * 4096));  // negative
    if (name == "pool") {
        size_t bytes = (16 + 2 * (rand() % 16)) * MIB;
        pool.idle.emplace(bytes, pool.take(bytes));
    }
    if (name == "tidy") {
        Field<double> field(8 * MIB);
        thrust::device_vector<float> temporary(4 * MIB);
        CHECK(cudaMallocAsync(&block, 32 * MIB, stream));
        CHECK(cudaFreeAsync(block, stream));
        CHECK(cudaFree(field.values));
    }
}

int main(int, char **words) {
    std::string name = words[1];
    float *values;
    cudaStream_t stream;
    time_t end = time(nullptr) + 30;
    for (int cycle = 0; name == "resets" && time(nullptr) < end; cycle++) {
        CHECK(cudaMalloc(&values, (64 + 2 * (cycle % 7)) * MIB));
        usleep(200000);
        CHECK(cudaDeviceReset());
    }
    CHECK(cudaMalloc(&values, MIB));
    CHECK(cudaStreamCreate(&stream));
    for (int cycle = 0; time(nullptr) < end; cycle++) {
        step(name, cycle, values, stream);
        touch<<<1, 32, 0, stream>>>(values);
        CHECK(cudaStreamSynchronize(stream));
        usleep(200000);
    }
}
