/* Reads the calling thread's Python stack, in CPython 3.9 to 3.14.
 *
 * Native code mostly allocates without the GIL, and taking it here could deadlock with the caller's
 * own locks. Python's functions for frames need the GIL, so the frames are read directly. That is
 * safe because a thread's frames, and their code objects, don't change while it is in a C call.
 */
#include "tracer.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

enum { MAX_DEPTH = 400, MAX_FILE_LENGTH = 300, MAX_NAME_LENGTH = 100 };
enum { TYPE_BASIC_SIZE = 32, INSTRUCTION_311 = 56, BYTECODE_311 = 184 };

/* Byte offsets of fields. `cframe` is 0 where the thread state points straight to its frame. */
struct layout {
    size_t cframe, frame, previous, code, file, name;
};

/* The size of a code object tells an ordinary build from one with another object header. */
static const struct {
    const char *version;
    size_t code_size;
    struct layout layout;
} FIXED_LAYOUTS[] = {
    {"3.9.", 176, {0, 24, 24, 32, 104, 112}},
    {"3.10.", 176, {0, 24, 24, 32, 104, 112}},
    {"3.11.", 184, {56, 8, 48, 32, 112, 120}},
    {"3.12.", 192, {56, 0, 8, 0, 112, 120}},
};

/* Later versions publish the offsets in _Py_DebugOffsets. These are indices of its words. */
static const struct {
    const char *version;
    struct layout indices;
} PUBLISHED_LAYOUTS[] = {
    {"3.13.", {0, 23, 29, 30, 35, 36}},
    {"3.14.", {0, 26, 32, 33, 40, 41}},
};

static struct {
    struct layout at;
    size_t object_type;
    void *code_type;
    int (*is_initialized)(void);
    void *(*thread_state)(void);
    int (*frame_line)(void *frame); /* NULL in 3.11 */
    int (*code_line)(void *code, int offset);
    ptrdiff_t (*length)(void *text);
    uint32_t (*character)(void *text, ptrdiff_t index);
} python;
static bool is_prepared;

static void *field(const void *object, size_t offset) {
    return *(void *const *)((const char *)object + offset);
}

static void *find(const char *name) { return real_dlsym(RTLD_DEFAULT, name); }

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

static bool find_layout(const char *version) {
    for (size_t at = 0; at < LENGTH(FIXED_LAYOUTS); at++)
        if (starts_with(version, FIXED_LAYOUTS[at].version)) {
            python.at = FIXED_LAYOUTS[at].layout;
            return (size_t)field(python.code_type, TYPE_BASIC_SIZE) == FIXED_LAYOUTS[at].code_size;
        }
    const uint64_t *words = find("_PyRuntime");
    for (size_t at = 0; at < LENGTH(PUBLISHED_LAYOUTS); at++)
        if (starts_with(version, PUBLISHED_LAYOUTS[at].version)) {
            struct layout index = PUBLISHED_LAYOUTS[at].indices;
            bool is_release = words && !memcmp(words, "xdebugpy", 8) && (words[1] & 0xF0) == 0xF0;
            if (is_release)
                python.at = (struct layout){0,
                                            words[index.frame],
                                            words[index.previous],
                                            words[index.code],
                                            words[index.file],
                                            words[index.name]};
            return is_release;
        }
    return false;
}

void python_prepare(void) {
    const char *(*get_version)(void) = find("Py_GetVersion");
    python.code_type = find("PyCode_Type");
    if (!get_version || !python.code_type || !find_layout(get_version()))
        return;
    /* A free-threaded build has a longer object header. */
    python.object_type = field(python.code_type, 8) == find("PyType_Type") ? 8 : 24;
    python.is_initialized = find("Py_IsInitialized");
    python.thread_state = find("PyGILState_GetThisThreadState");
    bool has_frame_objects = !find("PyFrame_GetLasti"); /* 3.11 added that, and ended those */
    python.frame_line =
        find(has_frame_objects ? "PyFrame_GetLineNumber" : "PyUnstable_InterpreterFrame_GetLine");
    python.code_line = find("PyCode_Addr2Line");
    python.length = find("PyUnicode_GetLength");
    python.character = find("PyUnicode_ReadChar");
    bool is_complete = python.is_initialized && python.thread_state && python.code_line &&
                       python.length && python.character;
    __atomic_store_n(&is_prepared, is_complete, __ATOMIC_RELEASE);
}

/* Write the end of a string and a NUL, with Python's escapes for all but ASCII. Return the size. */
static size_t write_text(char *out, size_t size, void *text) {
    ptrdiff_t length = python.length(text), most = size - 1;
    size_t used = 0;
    for (ptrdiff_t at = length > most ? length - most : 0; at < length && used < size - 1; at++) {
        uint32_t character = python.character(text, at);
        if (character && character < 128 && character != '\\')
            out[used++] = character;
        else if (used + 10 < size)
            used += snprintf(out + used, 11, "\\U%08x", character);
    }
    out[used] = '\0';
    return used + 1;
}

static int line_of(void *frame, void *code) {
    if (python.frame_line)
        return python.frame_line(frame);
    char *instruction = field(frame, INSTRUCTION_311);
    return python.code_line(code, instruction - ((char *)code + BYTECODE_311));
}

/* Write the stack as `struct stack` describes it, and return its length.
 *
 * Of a stack that is too deep, frames are dropped from the middle: the user's are at its ends.
 */
uint32_t python_capture(char *text, size_t size) {
    if (!__atomic_load_n(&is_prepared, __ATOMIC_ACQUIRE) || !python.is_initialized())
        return 0;
    void *holder = python.thread_state();
    if (holder && python.at.cframe)
        holder = field(holder, python.at.cframe);
    void *frame = holder ? field(holder, python.at.frame) : NULL;
    size_t used = 0, middle = 0;
    for (int depth = 0; frame && depth < MAX_DEPTH; depth++) {
        /* 3.14 keeps flags in the low bits. The frames that mark a call from C have no code. */
        void *code = (void *)((uintptr_t)field(frame, python.at.code) & ~(uintptr_t)3);
        if (code && field(code, python.object_type) == python.code_type) {
            while (size - used < MAX_FILE_LENGTH + MAX_NAME_LENGTH + 16) {
                size_t next = middle;
                for (int part = 0; part < 3; part++)
                    next += strlen(text + next) + 1;
                memmove(text + middle, text + next, used - next);
                used -= next - middle;
            }
            used += write_text(text + used, MAX_FILE_LENGTH, field(code, python.at.file));
            used += snprintf(text + used, 16, "%d", line_of(frame, code)) + 1;
            used += write_text(text + used, MAX_NAME_LENGTH, field(code, python.at.name));
            if (used <= size / 2)
                middle = used;
        }
        frame = field(frame, python.at.previous);
    }
    return used;
}
