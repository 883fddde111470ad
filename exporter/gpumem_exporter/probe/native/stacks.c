/* Takes the calling thread's stack, and finds the file that holds each of its addresses. */
#include "tracer.h"

#include <execinfo.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Unwinding takes a lock of the loader. A child that was forked meanwhile would inherit it locked,
 * and hang in its first dlopen. So a fork waits for the threads that unwind, and they for it.
 */
static int unwinding, forking;

/* Guards the trace's list of files. It is taken inside the loader's lock, never around it. glibc's
 * loader lets one thread in at a time too, but does not promise to, and ThreadSanitizer can't tell.
 */
static pthread_mutex_t files_lock = PTHREAD_MUTEX_INITIALIZER;

static void wait_for_none(int *count) {
    for (int waits = 0; __atomic_load_n(count, __ATOMIC_SEQ_CST) && waits < 5000; waits++)
        usleep(100);
}

static void add(int *count, int change) { __atomic_add_fetch(count, change, __ATOMIC_SEQ_CST); }

static void before_fork(void) {
    add(&forking, 1);
    wait_for_none(&unwinding);
}

static void in_parent(void) { add(&forking, -1); }

static void in_child(void) {
    unwinding = forking = 0;
    files_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static void begin_unwinding(void) {
    add(&unwinding, 1);
    for (int tries = 0; __atomic_load_n(&forking, __ATOMIC_SEQ_CST) && tries < 4; tries++) {
        add(&unwinding, -1);
        wait_for_none(&forking);
        add(&unwinding, 1);
    }
}

/* The first `backtrace` loads the unwinder, which must not happen inside an allocation. */
void stacks_prepare(void) {
    void *frame;
    backtrace(&frame, 1);
    python_prepare();
    pthread_atfork(before_fork, in_parent, in_child);
}

void stacks_capture(struct stack *stack) {
    void *frames[MAX_FRAMES];
    begin_unwinding();
    stack->depth = backtrace(frames, MAX_FRAMES);
    add(&unwinding, -1);
    for (uint32_t at = 0; at < stack->depth; at++)
        stack->frames[at] = (uintptr_t)frames[at] - 1; /* within the call, not after it */
    stack->python_length = python_capture(stack->python, sizeof stack->python);
}

struct search {
    struct stack *stack;
    struct trace *trace;
    uint64_t located; /* a bit for each frame */
};

/* Return a file's index in the trace. Index 0 stands for an unknown file. */
static uint64_t index_of(const char *name, struct module *modules) {
    char *path = realpath(*name ? name : "/proc/self/exe", NULL);
    uint64_t index = 1;
    if (!path || strlen(path) >= sizeof modules->path)
        index = MAX_MODULES;
    while (index < MAX_MODULES && *modules[index].path && strcmp(modules[index].path, path))
        index++;
    if (index < MAX_MODULES && !*modules[index].path) {
        modules[index].seen_at = nanoseconds(CLOCK_REALTIME);
        strcpy(modules[index].path, path);
    }
    free(path);
    return index % MAX_MODULES;
}

static bool contains(const struct dl_phdr_info *file, uintptr_t address) {
    for (int at = 0; at < file->dlpi_phnum; at++) {
        const ElfW(Phdr) *segment = &file->dlpi_phdr[at];
        if (segment->p_type == PT_LOAD &&
            address - file->dlpi_addr - segment->p_vaddr < segment->p_memsz)
            return true;
    }
    return false;
}

/* Resolving a path can take long on a network file system, so each loaded file's is kept. */
static uint64_t remembered_index_of(const struct dl_phdr_info *file, struct trace *trace) {
    static struct {
        uint64_t seen_at; /* differs in the trace of a forked child */
        uint64_t name_hash;
    } known[MAX_MODULES];
    uint64_t name_hash = file->dlpi_addr;
    for (const char *letter = file->dlpi_name; *letter; letter++)
        name_hash = name_hash * 1099511628211 + *letter;
    for (uint64_t index = 1; index < MAX_MODULES && known[index].seen_at; index++)
        if (known[index].name_hash == name_hash &&
            known[index].seen_at == trace->modules[index].seen_at)
            return index;
    uint64_t index = index_of(file->dlpi_name, trace->modules);
    known[index].seen_at = trace->modules[index].seen_at;
    known[index].name_hash = name_hash;
    return index;
}

static int locate_in(struct dl_phdr_info *file, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    uint64_t *frames = search->stack->frames, module = MAX_MODULES;
    for (uint32_t at = 0; at < search->stack->depth; at++) {
        if (search->located >> at & 1 || !contains(file, frames[at]))
            continue;
        if (module == MAX_MODULES) {
            pthread_mutex_lock(&files_lock);
            module = remembered_index_of(file, search->trace);
            pthread_mutex_unlock(&files_lock);
        }
        frames[at] = module << 48 | (frames[at] - file->dlpi_addr);
        search->located |= UINT64_C(1) << at;
    }
    return 0;
}

/* Turn addresses into places in files, which can still be named after the process has died. */
void stacks_locate(struct stack *stack, struct trace *trace) {
    struct search search = {stack, trace, 0};
    begin_unwinding();
    dl_iterate_phdr(locate_in, &search);
    add(&unwinding, -1);
    for (uint32_t at = 0; at < stack->depth; at++)
        if (!(search.located >> at & 1))
            stack->frames[at] = 0;
}
