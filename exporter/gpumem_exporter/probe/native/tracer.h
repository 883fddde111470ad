/* What the tracer's files share. Only the symbols marked EXPORTED are visible to the program. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define EXPORTED __attribute__((visibility("default")))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* The trace: a memfd that sources/native/reader.py reads from outside. Keep the two alike. */

enum { MAX_DEVICES = 64, MAX_MODULES = 256, MAX_STACKS = 4096, MAX_FRAMES = 60 };
enum { NO_DEVICE = MAX_DEVICES - 1 };
enum kind { DEVICE, MANAGED, PINNED, STREAM, CONTEXT, GRAPH, MODULE };

struct stack {
    uint64_t id;
    uint32_t depth, python_length;
    uint64_t frames[MAX_FRAMES]; /* module << 48 | address in its file, innermost first */
    char python[8192 - 496];     /* "file\0line\0function\0" for each frame, innermost first */
};

/* What is outstanding from one stack, for one kind on one device. */
struct usage {
    uint64_t id; /* of the stack at the same index; it changes when the index is reused */
    uint64_t bytes;
    uint32_t count;
    uint8_t kind, device, has_stack, has_freed;
};

/* The latest failed allocation. Its stack is at index MAX_STACKS. */
struct failure {
    uint64_t time, stack_id, requested_bytes, free_bytes, total_bytes, held_bytes;
    uint32_t count, recoveries;
    uint8_t kind, device, recovered, padding[5];
};

struct module {
    uint64_t seen_at; /* Unix time in nanoseconds: a file that is newer has been replaced */
    char path[1016];
};

struct trace {
    char magic[4];
    uint32_t version, stacks_used, dropped; /* `dropped` counts calls that found a table full */
    uint64_t exited_at;
    struct failure failure;
    uint8_t uuids[MAX_DEVICES][16];
    struct usage usages[MAX_STACKS];
    struct module modules[MAX_MODULES];
    struct stack stacks[MAX_STACKS + 1];
};

/* ledger.c */

/* Handles of different types can have the same value, so each type has its own name space. */
enum space {
    ADDRESSES, REGISTERED, PHYSICAL, MAPPINGS, ARRAYS,
    STREAMS, CONTEXTS, GRAPHS, MODULES, /* in the order of their kinds */
};

struct allocation {
    uint64_t key, bytes;
    uintptr_t context; /* whose destruction frees it; 0 if it outlives every context */
    uint32_t stack;    /* the ledger sets this */
    uint8_t space, kind, device;
};

bool ledger_open(void);
void ledger_name_device(int device, const uint8_t uuid[16]);
void ledger_add(struct allocation allocation);
bool ledger_remove(enum space space, uint64_t key, struct allocation *removed);
void ledger_put_back(struct allocation removed);
void ledger_retain(uint64_t handle);
void ledger_map(uint64_t address, uint64_t bytes, uint64_t handle);
void ledger_unmap(uint64_t address, uint64_t bytes);
void ledger_end_context(uintptr_t context);
void ledger_end_primary_context(int device);
void ledger_fail(struct allocation wanted, uint64_t free_bytes, uint64_t total_bytes);

/* stacks.c and python_stack.c */

/* The `prepare` functions use the dynamic loader, and the others never take its main lock. */
void stacks_prepare(void);
void stacks_capture(struct stack *stack);
void stacks_locate(struct stack *stack, struct trace *trace);
void python_prepare(void);
uint32_t python_capture(char *text, size_t size);

/* environment.c */

extern bool is_turned_off;

/* hooks.c */

void *real_dlsym(void *handle, const char *name);

static inline uint64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}
