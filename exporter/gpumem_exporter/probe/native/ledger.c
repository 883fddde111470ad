/* Keeps every outstanding allocation in a private table, and their sums by stack in the trace.
 *
 * One lock guards it all. Neither the driver nor the dynamic loader is called with that lock held,
 * because a library's constructor can allocate while its thread holds the loader's lock.
 */
#include "tracer.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_ENTRIES = 1 << 19, BUCKET_BITS = 17, SIZE_CLASSES = 256, STACKS_AFTER_A_HIGH = 32 };
enum { WITHOUT_STACK = MAX_DEVICES * (MODULE + 1) }; /* indices kept for calls that got no stack */
enum { MAPPING_GRANULE = 2 << 20 };
/* Linux's values, which old headers lack. */
enum { MEMFD_FLAGS = 0x1 | 0x2, ADD_SEALS = 1033, SEAL_SIZE = 0x1 | 0x2 | 0x4 };

/* Entries and stacks are linked by index. 0 is no entry, and a stack's link is its index plus 1. */
struct entry {
    struct allocation allocation;
    uint32_t next;
    uint32_t handles, mappings; /* physical memory lives until both are 0 */
    uint32_t physical;          /* of a mapping */
};

/* Time that may be spent on taking stacks: 1/`divisor` of the clock's, saved up to `most` ns. */
struct budget {
    int64_t divisor, most, left, updated_at;
};

static struct tables {
    uint32_t entries_used, free_entry, next_to_reuse;
    struct budget any, rising;
    struct {
        uint32_t count, highest, stacks_owed;
    } classes[MODULE + 1][SIZE_CLASSES];
    uint16_t stack_buckets[MAX_STACKS], next_stack[MAX_STACKS];
    uint32_t buckets[1 << BUCKET_BITS];
    struct entry entries[MAX_ENTRIES];
} *tables;

static struct trace *trace;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool tried_to_open;
static uint64_t surely_found_at; /* by `run`, which looks for new traces ten times a second */

/* A forked child must not write to its parent's trace. It gets its own if it uses CUDA. */
static void forget_parent(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (trace) {
        munmap(trace, sizeof *trace);
        munmap(tables, sizeof *tables);
    }
    trace = NULL;
    tried_to_open = false;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_parent);
}

__attribute__((destructor)) static void note_exit(void) {
    struct trace *opened = __atomic_load_n(&trace, __ATOMIC_ACQUIRE);
    if (opened)
        opened->exited_at = nanoseconds(CLOCK_MONOTONIC);
}

static int create_file(void) {
    struct rlimit file_size; /* exceeding `ulimit -f` would kill the program with SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &file_size) || file_size.rlim_cur < sizeof *trace)
        return -1;
    char name[32];
    snprintf(name, sizeof name, "gpumem-trace:%d", (int)getpid());
    int first = syscall(SYS_memfd_create, name, MEMFD_FLAGS);
    if (first < 0)
        return -1;
    int file = fcntl(first, F_DUPFD_CLOEXEC, 3); /* never in the place of a closed stdout */
    close(first);
    if (file >= 0 && (ftruncate(file, sizeof *trace) || fcntl(file, ADD_SEALS, SEAL_SIZE))) {
        close(file);
        return -1;
    }
    return file;
}

static void open_trace(void) {
    int file = create_file(), access = PROT_READ | PROT_WRITE;
    if (file < 0)
        return;
    tables = mmap(NULL, sizeof *tables, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    struct trace *opened = mmap(NULL, sizeof *trace, access, MAP_SHARED, file, 0);
    if (tables == MAP_FAILED || opened == MAP_FAILED) {
        if (tables != MAP_FAILED)
            munmap(tables, sizeof *tables);
        if (opened != MAP_FAILED)
            munmap(opened, sizeof *trace);
        close(file);
        return;
    }
    tables->any = (struct budget){.divisor = 1000, .most = 10000000};
    tables->rising = (struct budget){.divisor = 10, .most = 1000000000};
    surely_found_at = getenv("GPUMEM_RUN") ? nanoseconds(CLOCK_MONOTONIC) + 1000000000 : 0;
    opened->version = 1;
    memcpy(opened->magic, "GPUN", 4);
    __atomic_store_n(&trace, opened, __ATOMIC_RELEASE);
}

/* Return whether there is a trace. No other function here may be called unless there is. */
bool ledger_open(void) {
    if (__atomic_load_n(&trace, __ATOMIC_ACQUIRE))
        return true;
    pthread_mutex_lock(&lock);
    if (!tried_to_open)
        open_trace();
    tried_to_open = true;
    bool is_open = trace != NULL;
    pthread_mutex_unlock(&lock);
    return is_open;
}

void ledger_name_device(int device, const uint8_t uuid[16]) {
    pthread_mutex_lock(&lock);
    memcpy(trace->uuids[device], uuid, 16);
    pthread_mutex_unlock(&lock);
}

/* Sums by stack */

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9E3779B97F4A7C15);
    return hash ^ hash >> 32;
}

static uint64_t id_of(const struct stack *stack, const struct allocation *allocation) {
    uint64_t id = mix(1, allocation->kind << 8 | allocation->device);
    for (uint32_t at = 0; stack && at < stack->depth; at++)
        id = mix(id, stack->frames[at]);
    for (uint32_t at = 0; stack && at < stack->python_length; at++)
        id = mix(id, (uint8_t)stack->python[at]);
    return id;
}

static int find_stack(uint64_t id) {
    int link = tables->stack_buckets[id % MAX_STACKS];
    while (link && trace->usages[link - 1].id != id)
        link = tables->next_stack[link - 1];
    return link - 1;
}

/* Return the index of a stack with nothing outstanding, taken out of its bucket, or -1. */
static int reuse_stack(void) {
    for (int tries = 0; tries < MAX_STACKS; tries++) {
        int index = tables->next_to_reuse++ % MAX_STACKS;
        struct usage *usage = &trace->usages[index];
        if ((uint32_t)index < trace->stacks_used && usage->has_stack && !usage->count) {
            uint16_t *link = &tables->stack_buckets[usage->id % MAX_STACKS];
            while (*link != index + 1)
                link = &tables->next_stack[*link - 1];
            *link = tables->next_stack[index];
            return index;
        }
    }
    return -1;
}

static void copy_stack(int index, const struct stack *stack) {
    memcpy(&trace->stacks[index], stack, offsetof(struct stack, python) + stack->python_length);
}

static int add_stack(uint64_t id, const struct stack *stack, const struct allocation *allocation) {
    bool is_full = stack && trace->stacks_used >= MAX_STACKS - WITHOUT_STACK;
    int index = is_full ? reuse_stack() : (int)trace->stacks_used;
    if (index < 0)
        return -1;
    if (stack)
        copy_stack(index, stack);
    trace->usages[index] = (struct usage){
        .id = id,
        .kind = allocation->kind,
        .device = allocation->device,
        .has_stack = stack != NULL,
    };
    tables->next_stack[index] = tables->stack_buckets[id % MAX_STACKS];
    tables->stack_buckets[id % MAX_STACKS] = index + 1;
    trace->stacks_used += !is_full;
    return index;
}

/* Four classes for each power of two. */
static __typeof__(&tables->classes[0][0]) class_of(const struct allocation *allocation) {
    int power = 63 - __builtin_clzll(allocation->bytes | 4);
    return &tables->classes[allocation->kind][power * 4 + (allocation->bytes >> (power - 2) & 3)];
}

/* Entries */

static uint32_t *link_to(enum space space, uint64_t key) {
    uint32_t *link = &tables->buckets[mix(space, key) >> (64 - BUCKET_BITS)];
    for (; *link; link = &tables->entries[*link].next) {
        const struct allocation *other = &tables->entries[*link].allocation;
        if (other->key == key && other->space == space)
            break;
    }
    return link;
}

static void discard(uint32_t index) {
    struct entry *entry = &tables->entries[index];
    if (entry->handles || entry->mappings)
        return;
    if (entry->allocation.space == MAPPINGS) {
        tables->entries[entry->physical].mappings--;
        discard(entry->physical);
    } else {
        struct usage *usage = &trace->usages[entry->allocation.stack];
        usage->bytes -= entry->allocation.bytes;
        usage->count--;
        usage->has_freed = true;
        class_of(&entry->allocation)->count--;
    }
    entry->next = tables->free_entry;
    tables->free_entry = index;
}

static void unlink_entry(uint32_t *link) {
    uint32_t index = *link;
    *link = tables->entries[index].next;
    tables->entries[index].handles = 0;
    discard(index);
}

static struct entry *insert(const struct allocation *allocation) {
    uint32_t index = tables->free_entry;
    if (index) {
        tables->free_entry = tables->entries[index].next;
    } else if (tables->entries_used < MAX_ENTRIES - 1) {
        index = ++tables->entries_used;
    } else {
        trace->dropped++;
        return NULL;
    }
    if (allocation->space != MAPPINGS) {
        trace->usages[allocation->stack].bytes += allocation->bytes;
        trace->usages[allocation->stack].count++;
        class_of(allocation)->count++;
    }
    uint32_t *link = link_to(allocation->space, allocation->key);
    if (*link) /* the driver has reused the key, so it was freed in a way that is not traced */
        unlink_entry(link);
    tables->entries[index] = (struct entry){*allocation, .next = *link, .handles = 1};
    *link = index;
    return &tables->entries[index];
}

/* Which calls get a stack */

static bool has_time(struct budget *budget, int64_t now) {
    if (now != budget->updated_at) {
        budget->left += budget->updated_at ? (now - budget->updated_at) / budget->divisor
                                           : budget->most;
        budget->left = budget->left < budget->most ? budget->left : budget->most;
        budget->updated_at = now;
    }
    return budget->left > 0;
}

/* Return the budget that pays for this call's stack, or NULL to go without one.
 *
 * A stack costs more than a stream-ordered allocation does, so a steady program gets only a sample.
 * A leak keeps raising the number of outstanding allocations of its size, and the calls of that
 * size which follow each new high have a far larger budget.
 */
static struct budget *budget_for(const struct allocation *allocation) {
    __auto_type class = class_of(allocation);
    if (class->count >= class->highest) {
        class->highest = class->count + 1;
        class->stacks_owed = STACKS_AFTER_A_HIGH;
    }
    int64_t now = nanoseconds(CLOCK_MONOTONIC_COARSE);
    if (class->stacks_owed && has_time(&tables->rising, now)) {
        class->stacks_owed--;
        return &tables->rising;
    }
    return has_time(&tables->any, now) ? &tables->any : NULL;
}

/* Take this thread's stack and return its index, or -1. The lock is released meanwhile. */
static int record_stack(const struct allocation *allocation, struct budget *budget) {
    pthread_mutex_unlock(&lock);
    uint64_t began = nanoseconds(CLOCK_MONOTONIC);
    struct stack *stack = malloc(sizeof *stack); /* the thread's own stack may be small */
    if (stack) {
        stacks_capture(stack);
        stack->id = id_of(stack, allocation);
    }
    pthread_mutex_lock(&lock);
    int index = stack ? find_stack(stack->id) : -1;
    if (stack && index < 0) {
        pthread_mutex_unlock(&lock);
        stacks_locate(stack, trace);
        pthread_mutex_lock(&lock);
        if ((index = find_stack(stack->id)) < 0)
            index = add_stack(stack->id, stack, allocation);
    }
    budget->left -= nanoseconds(CLOCK_MONOTONIC) - began;
    free(stack);
    return index;
}

void ledger_add(struct allocation allocation) {
    pthread_mutex_lock(&lock);
    struct budget *budget = budget_for(&allocation);
    int index = budget ? record_stack(&allocation, budget) : -1;
    if (index < 0 && (index = find_stack(id_of(NULL, &allocation))) < 0)
        index = add_stack(id_of(NULL, &allocation), NULL, &allocation);
    allocation.stack = index;
    insert(&allocation);
    if (trace->failure.count && allocation.kind == trace->failure.kind)
        trace->failure.recovered = true;
    pthread_mutex_unlock(&lock);
}

/* Drop one handle. Return whether that was the last, and if so fill `removed`. */
bool ledger_remove(enum space space, uint64_t key, struct allocation *removed) {
    pthread_mutex_lock(&lock);
    uint32_t *link = link_to(space, key);
    bool is_last = *link && !--tables->entries[*link].handles;
    if (is_last) {
        *removed = tables->entries[*link].allocation;
        unlink_entry(link);
    }
    pthread_mutex_unlock(&lock);
    return is_last;
}

void ledger_put_back(struct allocation removed) {
    pthread_mutex_lock(&lock);
    insert(&removed);
    pthread_mutex_unlock(&lock);
}

void ledger_retain(uint64_t handle) {
    pthread_mutex_lock(&lock);
    uint32_t index = *link_to(PHYSICAL, handle);
    if (index)
        tables->entries[index].handles++;
    pthread_mutex_unlock(&lock);
}

/* Programs often release a handle as soon as it is mapped. The mapping then keeps the memory. */
void ledger_map(uint64_t address, uint64_t bytes, uint64_t handle) {
    pthread_mutex_lock(&lock);
    uint32_t physical = *link_to(PHYSICAL, handle);
    struct allocation range = {.key = address, .bytes = bytes, .space = MAPPINGS};
    struct entry *mapping = physical ? insert(&range) : NULL;
    if (mapping) {
        mapping->physical = physical;
        tables->entries[physical].mappings++;
    }
    pthread_mutex_unlock(&lock);
}

/* One call can unmap several mappings, with imported memory between them. */
void ledger_unmap(uint64_t address, uint64_t bytes) {
    pthread_mutex_lock(&lock);
    for (uint64_t done = 0, steps = 0; done < bytes && steps < MAX_ENTRIES; steps++) {
        uint32_t *link = link_to(MAPPINGS, address + done);
        done += *link ? tables->entries[*link].allocation.bytes : MAPPING_GRANULE;
        if (*link)
            unlink_entry(link);
    }
    pthread_mutex_unlock(&lock);
}

/* Remove what belongs to `context`, or if that is 0, to the primary context of `device`. */
static void end_context(uintptr_t context, int device) {
    pthread_mutex_lock(&lock);
    for (uint32_t index = 1; index <= tables->entries_used; index++) {
        const struct entry *entry = &tables->entries[index];
        uintptr_t owner = entry->allocation.context;
        if (!entry->handles || !owner)
            continue;
        if (context ? owner == context
                    : entry->allocation.device == device && !*link_to(CONTEXTS, owner))
            unlink_entry(link_to(entry->allocation.space, entry->allocation.key));
    }
    pthread_mutex_unlock(&lock);
}

void ledger_end_context(uintptr_t context) { end_context(context, -1); }

void ledger_end_primary_context(int device) { end_context(0, device); }

void ledger_fail(struct allocation wanted, uint64_t free_bytes, uint64_t total_bytes) {
    struct stack *stack = malloc(sizeof *stack);
    if (!stack)
        return;
    stacks_capture(stack);
    stack->id = id_of(stack, &wanted);
    stacks_locate(stack, trace);
    pthread_mutex_lock(&lock);
    uint64_t held_bytes = 0;
    for (uint32_t index = 0; index < trace->stacks_used; index++) {
        const struct usage *usage = &trace->usages[index];
        if (usage->kind == wanted.kind && (wanted.kind == PINNED || usage->device == wanted.device))
            held_bytes += usage->bytes;
    }
    copy_stack(MAX_STACKS, stack);
    trace->failure = (struct failure){
        .time = nanoseconds(CLOCK_MONOTONIC),
        .stack_id = stack->id,
        .requested_bytes = wanted.bytes,
        .free_bytes = free_bytes,
        .total_bytes = total_bytes,
        .held_bytes = held_bytes,
        .count = trace->failure.count + 1,
        .recoveries = trace->failure.recoveries + trace->failure.recovered,
        .kind = wanted.kind,
        .device = wanted.device,
    };
    pthread_mutex_unlock(&lock);
    free(stack);
    /* A program that dies of its first allocation would take its trace with it unseen. */
    while (nanoseconds(CLOCK_MONOTONIC) < surely_found_at)
        usleep(10000);
}
