/* Threads allocate from many stacks and free, while the main thread forks. Each keeps 1 MiB. */
#include <cuda.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 6, ROUNDS = 3000, FORKS = 20 };
static CUcontext context;

/* Each `path` gives another stack, and there are more of them than the trace has room for. */
__attribute__((noinline)) static CUdeviceptr descend(unsigned path, size_t bytes) {
    CUdeviceptr address = 0;
    if (path <= 1)
        cuMemAllocAsync(&address, bytes, NULL);
    else if (path & 1)
        address = descend(path >> 1, bytes) + 1 - (path & 1);
    else
        address = descend(path >> 1, bytes) * (1 - (path & 1));
    __asm__ volatile("" : : "r"(&address) : "memory");
    return address;
}

static void *work(void *number) {
    __typeof__(&cuMemFree) free_address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemFree_v2");
    CUdeviceptr addresses[ROUNDS];
    cuCtxSetCurrent(context);
    for (int round = 0; round < ROUNDS; round++) {
        errno = EDOM;
        addresses[round] = descend(1 << 15 | (long)number * ROUNDS + round, 512);
        if (errno != EDOM || (round % 3 && free_address(addresses[round])))
            abort();
    }
    for (int round = 0; round < ROUNDS; round += 3)
        free_address(addresses[round]);
    if (!cuMemAlloc(addresses, 1ul << 50) || cuMemAlloc(addresses, 1 << 20))
        abort();
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    cuDevicePrimaryCtxRetain(&context, 0);
    for (long number = 0; number < THREADS; number++)
        pthread_create(&threads[number], NULL, work, (void *)number);
    for (int forks = 0; forks < FORKS; forks++) {
        CUdeviceptr address;
        int status;
        if (!fork()) {
#if !defined __SANITIZE_ADDRESS__ && !defined __SANITIZE_THREAD__ /* their malloc may be locked */
            _exit(cuMemAlloc(&address, 1 << 30) || !dlopen("libm.so.6", RTLD_NOW));
#endif
            _exit(0);
        }
        if (wait(&status) < 0 || status)
            abort();
    }
    for (int number = 0; number < THREADS; number++)
        pthread_join(threads[number], NULL);
    puts("done");
    fflush(stdout);
    getchar();
}
