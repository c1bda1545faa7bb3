// The scenes workload, linked at a fixed address (not PIE).
#include "scenes.c"
