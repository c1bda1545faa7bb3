// The scenes workload at a fixed address.
#include "scenes.c"
