// For LD_PRELOAD: counts recorder's heap allocations, and prints the total when it exits.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static _Atomic long allocations;

void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
    allocations++;
    return __libc_calloc(count, size);
}

void *realloc(void *block, size_t size) {
    allocations++;
    return __libc_realloc(block, size);
}

__attribute__((destructor)) static void print_total(void) {
    if (strcmp(program_invocation_short_name, "recorder") == 0) dprintf(1, "%ld\n", allocations);
}
