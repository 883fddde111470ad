/* Threads make their first allocations at once, while paths resolve slowly, as on a network file
 * system. So the others are already waiting while one adds a file to the trace. Each keeps 1 MiB.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { THREADS = 6 };
static pthread_barrier_t start;

char *realpath(const char *name, char *resolved) {
    __typeof__(&realpath) next = dlsym(RTLD_NEXT, "realpath");
    usleep(50000);
    return next(name, resolved);
}

static void *work(void *context) {
    CUdeviceptr address;
    cuCtxSetCurrent(context);
    pthread_barrier_wait(&start);
    if (cuMemAlloc(&address, 1 << 20))
        abort();
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    CUcontext context;
    cuDevicePrimaryCtxRetain(&context, 0);
    pthread_barrier_init(&start, NULL, THREADS);
    for (int number = 0; number < THREADS; number++)
        pthread_create(&threads[number], NULL, work, context);
    for (int number = 0; number < THREADS; number++)
        pthread_join(threads[number], NULL);
    puts("done");
    fflush(stdout);
    getchar();
}
