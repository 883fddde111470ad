/* A program that looks for a driver in the usual ways, and says what it found. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>

extern int cuInit(unsigned) __attribute__((weak));

int main(void) {
    int files = 0;
    printf("weak %d\n", cuInit != NULL);
#ifndef STATIC
    printf("error at start %d\n", dlerror() != NULL);
    printf("default %d", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2") != NULL);
    printf(" with error %d\n", dlerror() != NULL);
    printf("global %d\n", dlsym(dlopen(NULL, RTLD_NOW), "cuGetProcAddress") != NULL);
    printf("next %d", dlsym(RTLD_NEXT, "getpid") != NULL);
    printf(" with error %d\n", dlerror() != NULL);
#endif
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        files++;
    printf("files %d\n", files);
    return closedir(folder);
}

#ifdef OWN_OPTIONS
const char *__asan_default_options(void) { return "detect_leaks=0"; }
#endif
