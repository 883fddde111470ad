/* Puts the tracer between a program and the driver, by each of the ways to reach a driver call:
 * linking against libcuda, dlsym, and cuGetProcAddress, which the CUDA runtime uses.
 *
 * Every traced call takes at most six integers or pointers, which x86-64 and AArch64 pass in
 * registers. One function type therefore serves them all, and passes them on unchanged.
 */
#include "tracer.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#include "calls.h"

#define PARAMETERS uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f
typedef int driver_call(PARAMETERS);

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED };
enum { MAX_STUBS = 256 };

enum action {
    LOOK_UP,
    START,
    ALLOCATE,
    ALLOCATE_PITCHED,
    ALLOCATE_MANAGED,
    ALLOCATE_ORDERED,
    ALLOCATE_PINNED,
    ALLOCATE_PHYSICAL,
    ALLOCATE_ARRAY,
    ALLOCATE_3D_ARRAY,
    ALLOCATE_MIPMAP,
    REGISTER,
    CREATE,
    RETAIN,
    MAP,
    UNMAP,
    FREE,
    RELEASE_PRIMARY,
    RESET_PRIMARY,
};

static const struct call {
    const char *symbol, *name;
    int since;
    enum action action;
    enum space space;
} CALLS[] = {
#define ROW(symbol, name, since, action, space) {#symbol, #name, since, action, space},
    ALL_CALLS(ROW)
#undef ROW
};

enum {
#define ROW(symbol, ...) INDEX_##symbol,
    ALL_CALLS(ROW)
#undef ROW
};

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_ACQUIRE)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELEASE)

/* The driver */

static struct {
    int (*current_context)(uintptr_t *context);
    int (*current_device)(int *device);
    int (*uuid)(uint8_t uuid[16], int device);
    int (*memory)(size_t *free, size_t *total);
    int (*primary_state)(int device, unsigned *flags, int *active);
    driver_call *next[LENGTH(CALLS)]; /* what each symbol would be without this library */
} driver;
static bool is_prepared;

/* A Python extension's libcuda is outside the global scope, where RTLD_NEXT does not look. */
static void *next_definition(const char *symbol) {
    void *found = real_dlsym(RTLD_NEXT, symbol);
    void *library = found ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return library ? real_dlsym(library, symbol) : found;
}

/* Look everything up at the first sight of CUDA, while the program expects the loader to be used.
 * Later, its thread may hold a lock that a constructor in another thread's dlopen is waiting for.
 */
static void prepare(void) {
    static bool is_begun;
    if (LOAD(is_begun) || __atomic_exchange_n(&is_begun, true, __ATOMIC_ACQ_REL))
        return;
    int saved_errno = errno;
    driver.current_context = next_definition("cuCtxGetCurrent");
    driver.current_device = next_definition("cuCtxGetDevice");
    driver.memory = next_definition("cuMemGetInfo_v2");
    driver.primary_state = next_definition("cuDevicePrimaryCtxGetState");
    driver.uuid = next_definition("cuDeviceGetUuid_v2"); /* gives a MIG instance's own */
    if (!driver.uuid)
        driver.uuid = next_definition("cuDeviceGetUuid");
    if (driver.current_context && driver.current_device && driver.memory && driver.uuid &&
        driver.primary_state) {
        for (size_t index = 0; index < LENGTH(CALLS); index++)
            STORE(driver.next[index], (driver_call *)next_definition(CALLS[index].symbol));
        stacks_prepare();
        STORE(is_prepared, true);
    } else {
        STORE(is_begun, false); /* libcuda may yet be loaded */
    }
    dlerror();
    errno = saved_errno;
}

/* What a call allocates */

struct array_descriptor {
    size_t width, height;
    unsigned format, channels;
};

struct array_3d_descriptor {
    size_t width, height, depth;
    unsigned format, channels, flags;
};

struct physical_properties {
    int type, handle_types, location_type;
    uint8_t device;
};

enum { LAYERED_OR_CUBEMAP = 0x01 | 0x04, SPARSE_OR_DEFERRED = 0x40 | 0x80 };
enum { LOCATION_HOST = 2, LOCATION_HOST_NUMA_CURRENT = 4 };

/* The size of an array without the driver's padding. Packed formats count a byte a channel. */
static uint64_t array_bytes(struct array_3d_descriptor array, unsigned levels) {
    unsigned format = array.format;
    bool is_32_bit = format == 0x03 || format == 0x0a || format == 0x20;
    bool is_16_bit = format == 0x02 || format == 0x09 || format == 0x10 ||
                     (format >= 0xc3 && format <= 0xc5) || (format >= 0xc9 && format <= 0xcb);
    uint64_t elements = 0;
    for (unsigned level = 0; level < (levels ?: 1) && level < 32; level++) {
        size_t depth = array.flags & LAYERED_OR_CUBEMAP ? array.depth : array.depth >> level;
        elements += (array.width >> level ?: 1) * (array.height >> level ?: 1) * (depth ?: 1);
    }
    uint64_t element_bytes = array.channels * (is_32_bit ? 4 : is_16_bit ? 2 : 1);
    return array.flags & SPARSE_OR_DEFERRED ? 0 : elements * element_bytes;
}

/* Return the index of a device in the trace, and put its UUID there. */
static uint8_t index_of_device(int device) {
    uint8_t uuid[16];
    if (device < 0 || device >= NO_DEVICE)
        return NO_DEVICE;
    if (driver.uuid(uuid, device) == SUCCESS)
        ledger_name_device(device, uuid);
    return device;
}

static unsigned contexts_ended; /* after which another context can get the same address */

/* Return the index of the device of the thread's current context. */
static uint8_t current_device(uintptr_t context) {
    static __thread struct {
        uintptr_t context;
        unsigned contexts_ended;
        uint8_t device;
    } known = {.device = NO_DEVICE};
    if (known.context != context || known.contexts_ended != LOAD(contexts_ended)) {
        int device = -1;
        known.context = context;
        known.contexts_ended = LOAD(contexts_ended);
        driver.current_device(&device);
        known.device = index_of_device(device);
    }
    return known.device;
}

/* Describe a call that succeeded or lacked memory. The driver has accepted its pointers by then. */
static struct allocation describe(const struct call *call, const uintptr_t *arguments, bool made) {
    struct allocation allocation = {.bytes = arguments[1], .space = call->space, .kind = DEVICE};
    driver.current_context(&allocation.context);
    allocation.device = current_device(allocation.context);
    if (made)
        allocation.key = call->action == REGISTER ? arguments[0] : *(uint64_t *)arguments[0];
    switch (call->action) {
    case ALLOCATE_PITCHED:
        allocation.bytes = (made ? *(size_t *)arguments[1] : arguments[2]) * arguments[3];
        break;
    case ALLOCATE_MANAGED:
        allocation.kind = MANAGED;
        break;
    case ALLOCATE_ORDERED:
        allocation.context = 0;
        break;
    case ALLOCATE_PINNED:
    case REGISTER:
        allocation.kind = PINNED;
        break;
    case ALLOCATE_PHYSICAL: {
        const struct physical_properties *properties = (void *)arguments[2];
        int location = properties->location_type;
        if (location >= LOCATION_HOST && location <= LOCATION_HOST_NUMA_CURRENT)
            allocation.kind = PINNED;
        else
            allocation.device = index_of_device(properties->device);
        allocation.context = 0;
        break;
    }
    case ALLOCATE_ARRAY: {
        const struct array_descriptor *flat = (void *)arguments[1];
        struct array_3d_descriptor array = {flat->width,  flat->height,   0,
                                            flat->format, flat->channels, 0};
        allocation.bytes = array_bytes(array, 1);
        break;
    }
    case ALLOCATE_3D_ARRAY:
    case ALLOCATE_MIPMAP:
        allocation.bytes = array_bytes(*(struct array_3d_descriptor *)arguments[1],
                                       call->action == ALLOCATE_MIPMAP ? arguments[2] : 1);
        break;
    case CREATE:
        allocation.bytes = 0;
        allocation.kind = STREAM + (call->space - STREAMS);
        if (call->space == CONTEXTS)
            allocation.context = 0;
        break;
    default:
        break;
    }
    return allocation;
}

/* A negative size is refused as an invalid value, but it is a failed allocation to its program. */
static bool lacked_memory(const struct call *call, const uintptr_t *arguments, int result) {
    bool has_size = call->action == ALLOCATE || call->action == ALLOCATE_MANAGED ||
                    call->action == ALLOCATE_ORDERED || call->action == ALLOCATE_PINNED;
    return result == OUT_OF_MEMORY || (result == INVALID_VALUE && has_size && arguments[1] >> 40);
}

static void record_failure(const struct call *call, const uintptr_t *arguments) {
    size_t free_bytes = 0, total_bytes = 0;
    struct allocation wanted = describe(call, arguments, false);
    int current = -1;
    driver.current_device(&current);
    if (current == wanted.device)
        driver.memory(&free_bytes, &total_bytes);
    if (call->action == CREATE)
        wanted.kind = DEVICE;
    ledger_fail(wanted, free_bytes, total_bytes);
}

static void record(const struct call *call, const uintptr_t *arguments, int result) {
    bool allocates = call->action >= ALLOCATE && call->action <= CREATE;
    unsigned flags;
    int is_active = 1;
    if (result != SUCCESS) {
        if (allocates && lacked_memory(call, arguments, result))
            record_failure(call, arguments);
    } else if (allocates) {
        struct allocation allocation = describe(call, arguments, true);
        if (allocation.key) /* asking for 0 bytes can succeed, and give no address */
            ledger_add(allocation);
    } else if (call->action == RETAIN) {
        ledger_retain(*(uint64_t *)arguments[0]);
    } else if (call->action == MAP) {
        ledger_map(arguments[0], arguments[1], arguments[3]);
    } else if (call->action == FREE && call->space == CONTEXTS && arguments[0]) {
        __atomic_add_fetch(&contexts_ended, 1, __ATOMIC_RELEASE);
        ledger_end_context(arguments[0]);
    } else if (call->action == RELEASE_PRIMARY || call->action == RESET_PRIMARY) {
        if (call->action == RELEASE_PRIMARY)
            driver.primary_state(arguments[0], &flags, &is_active);
        if (call->action == RESET_PRIMARY || !is_active)
            ledger_end_primary_context(arguments[0]);
    }
}

/* Calling through */

static void *stub_for(const struct call *call, void *real);

static int look_up(driver_call *real, PARAMETERS) {
    int result = real(a, b, c, d, e, f), version = c;
    void **found = (void **)b;
    for (size_t index = 0; result == SUCCESS && *found && index < LENGTH(CALLS); index++)
        if (version >= CALLS[index].since && !strcmp(CALLS[index].name, (const char *)a)) {
            *found = stub_for(&CALLS[index], *found);
            break;
        }
    return result;
}

static int call_through(PARAMETERS, const struct call *call, driver_call *real) {
    /* Another preloaded library can lead one call through here twice. */
    static __thread bool is_inside;
    if (call->action == LOOK_UP)
        return look_up(real, a, b, c, d, e, f);
    int *error = &errno, saved_errno = *error;
    if (is_inside || is_turned_off || !LOAD(is_prepared) || !ledger_open()) {
        *error = saved_errno;
        return real(a, b, c, d, e, f);
    }
    is_inside = true;
    /* Frees are recorded first: once the driver has the address back, it can give it out again. */
    struct allocation freed;
    bool is_freed = call->action == FREE && ledger_remove(call->space, a, &freed);
    if (call->action == UNMAP)
        ledger_unmap(a, b);
    *error = saved_errno;
    int result = real(a, b, c, d, e, f);
    saved_errno = *error;
    if (is_freed && result != SUCCESS && call->space != PHYSICAL)
        ledger_put_back(freed);
    record(call, (uintptr_t[]){a, b, c, d}, result);
    *error = saved_errno;
    is_inside = false;
    return result;
}

/* Linked programs call these. Each has a static name too, which no other library can replace. */

static int call_next(PARAMETERS, int index) {
    prepare();
    driver_call *real = LOAD(driver.next[index]) ?: next_definition(CALLS[index].symbol);
    return real ? call_through(a, b, c, d, e, f, &CALLS[index], real) : NOT_INITIALIZED;
}

#define ROW(symbol, ...)                                                                           \
    static int own_##symbol(PARAMETERS) { return call_next(a, b, c, d, e, f, INDEX_##symbol); }    \
    EXPORTED driver_call symbol __attribute__((alias("own_" #symbol)));
LINKED_CALLS(ROW)
#undef ROW

static driver_call *const OWN[LENGTH(CALLS)] = {
#define ROW(symbol, ...) own_##symbol,
    LINKED_CALLS(ROW)
#undef ROW
};

/* A look-up gets a stub that is bound to the very function that it found. That may be any version
 * of the call, or another preloaded library's.
 */

static struct {
    const struct call *call;
    driver_call *real;
} bound[MAX_STUBS];

/* clang-format off */
#define SIXTEEN(EACH, high) EACH(high##0) EACH(high##1) EACH(high##2) EACH(high##3) EACH(high##4) \
    EACH(high##5) EACH(high##6) EACH(high##7) EACH(high##8) EACH(high##9) EACH(high##a) \
    EACH(high##b) EACH(high##c) EACH(high##d) EACH(high##e) EACH(high##f)
#define ALL_STUBS(EACH) SIXTEEN(EACH, 0x0) SIXTEEN(EACH, 0x1) SIXTEEN(EACH, 0x2) \
    SIXTEEN(EACH, 0x3) SIXTEEN(EACH, 0x4) SIXTEEN(EACH, 0x5) SIXTEEN(EACH, 0x6) \
    SIXTEEN(EACH, 0x7) SIXTEEN(EACH, 0x8) SIXTEEN(EACH, 0x9) SIXTEEN(EACH, 0xa) \
    SIXTEEN(EACH, 0xb) SIXTEEN(EACH, 0xc) SIXTEEN(EACH, 0xd) SIXTEEN(EACH, 0xe) SIXTEEN(EACH, 0xf)
/* clang-format on */

__attribute__((noinline)) static int call_bound(PARAMETERS, int index) {
    return call_through(a, b, c, d, e, f, LOAD(bound[index].call), LOAD(bound[index].real));
}

#define STUB(index)                                                                                \
    static int stub_##index(PARAMETERS) { return call_bound(a, b, c, d, e, f, index); }
ALL_STUBS(STUB)
#undef STUB

#define STUB(index) stub_##index,
static driver_call *const STUBS[MAX_STUBS] = {ALL_STUBS(STUB)};
#undef STUB

static void *stub_for(const struct call *call, void *real) {
    if (real == OWN[call - CALLS])
        return real;
    for (int index = 0; index < MAX_STUBS; index++) {
        driver_call *taken = NULL;
        if (real == STUBS[index])
            return real;
        if (__atomic_compare_exchange_n(&bound[index].real, &taken, real, false, __ATOMIC_ACQ_REL,
                                        __ATOMIC_ACQUIRE) ||
            taken == real) {
            STORE(bound[index].call, call);
            return STUBS[index];
        }
    }
    return real;
}

/* dlsym */

/* glibc 2.34 gave these new versions. The first ones work with every glibc. */
#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif
__asm__(".symver dlvsym, dlvsym@" FIRST_GLIBC);
__asm__(".symver dlopen, dlopen@" FIRST_GLIBC);
__asm__(".symver dlerror, dlerror@" FIRST_GLIBC);

typedef void *dlsym_call(void *, const char *);

/* Sanitizers call dlsym before they can check anything, and their checks prevent a tail call. */
#define UNCHECKED __attribute__((no_sanitize_address, no_sanitize_thread))

/* Return glibc's dlsym, or that of a later preloaded library which also wraps it. */
UNCHECKED static dlsym_call *next_dlsym(void) {
    static dlsym_call *next;
    if (!LOAD(next)) {
        dlsym_call *glibcs = dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
        STORE(next, (dlsym_call *)glibcs(RTLD_NEXT, "dlsym"));
    }
    return LOAD(next);
}

void *real_dlsym(void *handle, const char *name) {
    void *volatile found = next_dlsym()(handle, name); /* no tail call: RTLD_NEXT is after us */
    return found;
}

__attribute__((noinline)) static void *find_traced(void *handle, const struct call *call) {
    void *found = real_dlsym(handle, call->symbol);
    /* Our own export must not make a program believe that there is a driver. */
    if (found && found == OWN[call - CALLS] && !next_definition(call->symbol))
        return real_dlsym(RTLD_NEXT, call->symbol);
    if (found)
        prepare();
    return found ? stub_for(call, found) : NULL;
}

__attribute__((noinline)) static const struct call *call_with_symbol(const char *symbol) {
    for (size_t index = 0; index < LENGTH(CALLS); index++)
        if (!strcmp(CALLS[index].symbol, symbol))
            return &CALLS[index];
    return NULL;
}

/* RTLD_NEXT and RTLD_DEFAULT depend on who calls, which glibc reads from the return address. So the
 * last line must be a tail call, and build.py always optimises.
 */
EXPORTED UNCHECKED void *dlsym(void *handle, const char *name) {
    bool may_be_traced = handle != RTLD_NEXT && name[0] == 'c' && name[1] == 'u';
    const struct call *call = may_be_traced ? call_with_symbol(name) : NULL;
    if (call && (handle != RTLD_DEFAULT || OWN[call - CALLS]))
        return find_traced(handle, call);
    return next_dlsym()(handle, name);
}
