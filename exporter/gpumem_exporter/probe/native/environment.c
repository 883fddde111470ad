/* What the tracer does as any program starts, whether or not that program will use CUDA. */
#include "tracer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

/* These give their command another root folder, where ld.so would complain of a missing file. */
static const char *const CONTAINER_LAUNCHERS[] = {
    "apptainer", "bwrap", "ch-run", "chroot", "enroot", "proot", "shifter", "singularity",
};

extern void Py_Initialize(void) __attribute__((weak, visibility("default")));

/* Without this, a program built with AddressSanitizer refuses to start after any other library. */
EXPORTED __attribute__((no_sanitize_address)) const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

static bool launches_containers(void) {
    const char *path = (const char *)getauxval(AT_EXECFN);
    for (size_t at = 0; path && at < LENGTH(CONTAINER_LAUNCHERS); at++)
        if (!strcmp(basename(path), CONTAINER_LAUNCHERS[at]))
            return true;
    return false;
}

/* The variable is edited in place, because shells and Go programs don't read it through getenv. */
static void leave_preload(void) {
    char *entry = getenv("LD_PRELOAD"), *kept = entry;
    while (entry && *entry) {
        size_t length = strcspn(entry, ": ");
        length += entry[length] != '\0';
        if (!memmem(entry, length, "/libgpumem-", strlen("/libgpumem-")))
            kept = (char *)memmove(kept, entry, length) + length;
        entry += length;
    }
    if (kept)
        *kept = '\0';
}

static bool lists(const char *path, const char *folder) {
    for (size_t length = strlen(folder); path; path = strchr(path, ':'), path += path != NULL)
        if (!strncmp(path, folder, length) && (path[length] == ':' || !path[length]))
            return true;
    return false;
}

/* Put the Python probe back on PYTHONPATH, if a script between `run` and Python has replaced it. */
static void restore_probe(void) {
    const char *folder = getenv("GPUMEM_PROBE_FOLDER"), *path = getenv("PYTHONPATH") ?: "";
    char *joined;
    if (folder && *folder && !lists(path, folder) &&
        asprintf(&joined, *path ? "%s:%s" : "%s%s", folder, path) >= 0) {
        setenv("PYTHONPATH", joined, 1);
        free(joined);
    }
}

static bool says_off(const char *variable) {
    const char *value = getenv(variable) ?: "";
    return !strcasecmp(value, "off") || !strcmp(value, "0") || !strcasecmp(value, "false") ||
           !strcasecmp(value, "no");
}

bool is_turned_off;

__attribute__((constructor)) static void start(void) {
    is_turned_off = says_off("GPUMEM_PROBE") || says_off("GPUMEM_NATIVE");
    if (launches_containers())
        leave_preload();
    else if (Py_Initialize)
        restore_probe();
}
