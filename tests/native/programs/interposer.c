/* Another preloaded library, which wraps one call of libc and one of the driver, as HAMi does. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int puts(const char *text) {
    int (*next)(const char *) = dlsym(RTLD_NEXT, "puts");
    printf(NAME " ");
    return next(text);
}

int cuMemAlloc_v2(void *address, size_t bytes) {
    int (*real)(void *, size_t) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2");
    return real(address, bytes);
}
