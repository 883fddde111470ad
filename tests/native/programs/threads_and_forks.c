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
/* Threads wait here until the forks are over. ThreadSanitizer would take one that has ended, and is
 * not joined yet, for a thread of the child, and report races with it there.
 */
static pthread_barrier_t all_done;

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
    pthread_barrier_wait(&all_done);
    return NULL;
}

static void fork_and_wait(void) {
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

int main(void) {
    pthread_t threads[THREADS];
    cuDevicePrimaryCtxRetain(&context, 0);
    pthread_barrier_init(&all_done, NULL, THREADS + 1);
    for (long number = 0; number < THREADS; number++)
        pthread_create(&threads[number], NULL, work, (void *)number);
    for (int forks = 0; forks < FORKS; forks++)
        fork_and_wait();
    pthread_barrier_wait(&all_done);
    for (int number = 0; number < THREADS; number++)
        pthread_join(threads[number], NULL);
    fork_and_wait(); /* ThreadSanitizer checks a child only if its parent had one thread */
    puts("done");
    fflush(stdout);
    getchar();
}
