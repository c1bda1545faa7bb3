// Loads a plug-in with RTLD_DEEPBIND, as PHP loads its extensions, and gives it blocks to free.
// Prints each function's bytes allocated, and those that are still in use.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((noinline)) void hands_over(void (*take)(void *)) {
    for (int block = 0; block < 10; block++) take(malloc(1000));
}

int main(void) {
    // $ORIGIN is the folder of whatever calls dlopen, so this fails if a wrapper does.
    void *plugin = dlopen("$ORIGIN/libdeep_binding", RTLD_LAZY | RTLD_DEEPBIND);
    if (!plugin) return fprintf(stderr, "%s\n", dlerror()), 1;
    hands_over(dlsym(plugin, "take"));
    ((void (*)(void))dlsym(plugin, "allocates_in_plugin"))();
    puts("hands_over 10000 0\nallocates_in_plugin 1200 700");
}
