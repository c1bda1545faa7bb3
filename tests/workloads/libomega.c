// A library for the scenes workload. libalpha and libomega differ only in their names.
#include "scenes.h"

TOUCHER(omega_touch, 1)
toucher *entry = omega_touch;
