// A library for the scenes workload. libalpha and libomega differ only in their names.
#include "scenes.h"

TOUCHER(alpha_touch, 1)
toucher *entry = alpha_touch;
