// A plug-in for `late_calls`.
#include "late_calls.h"
