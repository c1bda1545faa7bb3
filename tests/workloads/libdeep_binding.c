// The plug-in of `deep_binding`.
#include <stdlib.h>

static void *volatile kept;

void take(void *block) { free(block); }

void allocates_in_plugin(void) {
    kept = calloc(5, 100);
    kept = realloc(kept, 700);
}
