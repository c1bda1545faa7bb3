"""Like the workload `allocations`, with objects small enough for Python's own pools."""

import os
import sys
import threading
from itertools import repeat

SCALE = int(sys.argv[1])
LENGTH = 400
SIZE = sys.getsizeof(b"x" * LENGTH)
SLOTS = list(range(SCALE))
FIFTY_TIMES_EACH = sorted(SLOTS * 50)
KEPT = [[None] * SCALE for _ in range(3)]


def churns():
    for _ in repeat(None, 20 * SCALE):
        b"x" * LENGTH


def leaks_rarely():
    for slot in FIFTY_TIMES_EACH:
        KEPT[0][slot] = b"x" * LENGTH


def keeps_on_a_thread():
    for slot in SLOTS:
        KEPT[1][slot] = b"x" * LENGTH


def keeps_in_a_child():
    for slot in SLOTS:
        KEPT[2][slot] = b"x" * LENGTH


def tell(function, allocated, in_use):
    print(function.__name__, allocated * SCALE * SIZE, in_use * SCALE * SIZE, flush=True)


churns()
tell(churns, 20, 0)
leaks_rarely()
tell(leaks_rarely, 50, 1)
thread = threading.Thread(target=keeps_on_a_thread)
thread.start()
thread.join()
tell(keeps_on_a_thread, 1, 1)
if os.fork() == 0:
    keeps_in_a_child()
    tell(keeps_in_a_child, 1, 1)
else:
    os.wait()
# Python would free everything as it ends.
os._exit(0)
