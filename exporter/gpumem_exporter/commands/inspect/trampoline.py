"""The x86-64 code that a borrowed thread runs. It starts a new thread, and resumes its own work.

It needs nothing more from `inspect` once it has begun, so `inspect` can die at any moment. It is
kept assembled, so that `inspect` works where there is no compiler. A test assembles the right
column and compares it with the left.
"""

import struct
from collections.abc import Mapping

SCRIPT_BYTES = 2048
RED_ZONE_BYTES = 128  # below the stack pointer, and still the interrupted function's
# What the code expects on its stack, from the stack pointer up. The script follows.
SAVED_REGISTERS = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8"),
    *("rax", "rcx", "rdx", "rsi", "rdi", "eflags", "rip"),
)
# Their addresses follow the code, in this order.
FUNCTIONS = (
    *("__errno_location", "pthread_create", "pthread_self", "pthread_detach"),
    *("Py_IsInitialized", "PyGILState_Ensure", "PyDict_New", "PyRun_StringFlags"),
    *("Py_DecRef", "PyErr_Clear", "PyGILState_Release"),
)

LISTING = """
# Save the vector registers and errno.
4889e5            | mov rbp, rsp
4881ec00100000    | sub rsp, 4096
4883e4c0          | and rsp, -64
fc                | cld
488dbc2400020000  | lea rdi, [rsp+512]
b940000000        | mov ecx, 64
31c0              | xor eax, eax
f3aa              | rep stosb
b0e7              | mov al, 0xe7
31d2              | xor edx, edx
480fae2424        | xsave64 [rsp]
ff1536010000      | call [rip+__errno_location]
4889c3            | mov rbx, rax
448b30            | mov r14d, [rax]
# mmap a page, and copy the script to it.
31ff              | xor edi, edi
be00080000        | mov esi, 2048
ba03000000        | mov edx, 3
41ba22000000      | mov r10d, 0x22
4983c8ff          | or r8, -1
4531c9            | xor r9d, r9d
b809000000        | mov eax, 9
0f05              | syscall
4885c0            | test rax, rax
7837              | js resume
4989c7            | mov r15, rax
4889c7            | mov rdi, rax
488db588000000    | lea rsi, [rbp+136]
b900080000        | mov ecx, 2048
f3a4              | rep movsb
# Start the thread.
488dbc24f80f0000  | lea rdi, [rsp+4088]
31f6              | xor esi, esi
488d153f000000    | lea rdx, [rip+thread]
4c89f9            | mov rcx, r15
ff15e5000000      | call [rip+pthread_create]
85c0              | test eax, eax
7405              | jz resume
e8bc000000        | call unmap
# Restore everything, and return over the script and the red zone.
448933            | resume: mov [rbx], r14d
b8e7000000        | mov eax, 0xe7
31d2              | xor edx, edx
480fae2c24        | xrstor64 [rsp]
4889ec            | mov rsp, rbp
415f415e415d415c  | pop r15; pop r14; pop r13; pop r12
5d5b415b415a      | pop rbp; pop rbx; pop r11; pop r10
415941585859      | pop r9; pop r8; pop rax; pop rcx
5a5e5f9d          | pop rdx; pop rsi; pop rdi; popfq
c28008            | ret 2048+128
# The new thread. It blocks all signals but those of a crash, and the two that glibc needs.
41575355          | thread: push r15; push rbx; push rbp
4989ff            | mov r15, rdi
31ff              | xor edi, edi
488d358f000000    | lea rsi, [rip+signals]
31d2              | xor edx, edx
41ba08000000      | mov r10d, 8
b80e000000        | mov eax, 14
0f05              | syscall
ff1592000000      | call [rip+pthread_self]
4889c7            | mov rdi, rax
ff1591000000      | call [rip+pthread_detach]
ff1593000000      | call [rip+Py_IsInitialized]
85c0              | test eax, eax
744d              | jz end
# Take the GIL, and run the script in a namespace of its own.
ff1591000000      | call [rip+PyGILState_Ensure]
89c5              | mov ebp, eax
ff1591000000      | call [rip+PyDict_New]
4889c3            | mov rbx, rax
4885c0            | test rax, rax
7429              | jz release
4c89ff            | mov rdi, r15
be01010000        | mov esi, 257
4889da            | mov rdx, rbx
4889d9            | mov rcx, rbx
4531c0            | xor r8d, r8d
ff157a000000      | call [rip+PyRun_StringFlags]
4889c7            | mov rdi, rax
ff1579000000      | call [rip+Py_DecRef]
4889df            | mov rdi, rbx
ff1570000000      | call [rip+Py_DecRef]
ff1572000000      | release: call [rip+PyErr_Clear]
89ef              | mov edi, ebp
ff1572000000      | call [rip+PyGILState_Release]
e805000000        | end: call unmap
5d5b415f          | pop rbp; pop rbx; pop r15
c3                | ret
4c89ff            | unmap: mov rdi, r15
be00080000        | mov esi, 2048
b80b000000        | mov eax, 11
0f05              | syscall
c3                | ret
17fbff7ffeffffff  | signals: .quad 0xfffffffe7ffffb17
"""


def code(addresses: Mapping[str, int]) -> bytes:
    """Return the code for a process that has FUNCTIONS at these addresses, in whole words."""
    lines = [line.partition("|")[0] for line in LISTING.splitlines() if "|" in line]
    table = struct.pack(f"<{len(FUNCTIONS)}Q", *(addresses[name] for name in FUNCTIONS))
    whole = bytes.fromhex("".join(lines)) + table
    return whole + bytes(-len(whole) % 8)


def stack(registers: Mapping[str, int], script: bytes) -> bytes:
    """Return what goes below the red zone, for a thread that is to resume with these registers."""
    if len(script) >= SCRIPT_BYTES:
        raise ValueError(f"a script of {len(script)} bytes does not fit")
    saved = (registers[name] for name in SAVED_REGISTERS)
    return struct.pack(f"<{len(SAVED_REGISTERS)}Q{SCRIPT_BYTES}s", *saved, script)
