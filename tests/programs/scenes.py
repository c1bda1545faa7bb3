"""Takes known numbers of page faults, at addresses from 0x200000000000 on, under known functions.

usage: scenes.py SCENE...
"""

import asyncio
import ctypes
import os
import sys
import threading

PAGE, START = 4096, 0x200000000000
libc = ctypes.CDLL(None)
libc.mmap.argtypes = [ctypes.c_size_t] * 6
libc.madvise.argtypes = [ctypes.c_size_t] * 3
libc.mmap(START, 100 * PAGE, 3, 0x32, -1, 0)
PAGES = (ctypes.c_char * (100 * PAGE)).from_address(START)


def touch(count=100):
    libc.madvise(START, 100 * PAGE, 4)
    for page in range(count):
        PAGES[page * PAGE] = 1  # the faults


class Cart:
    def __init__(self):
        touch(1)

    def handle(self):
        touch()


def methods():
    for _ in range(100):
        cart = Cart()
    cart.handle()


def generators():
    def inner():
        yield
        touch()

    def outer():
        yield from inner()

    for _ in outer():
        pass


def coroutines():
    async def fetch():
        await asyncio.sleep(0)
        touch()

    async def serve():
        await fetch()

    asyncio.run(serve())


def threads():
    idle = threading.Event()
    worker = threading.Thread(target=lambda: go.wait() and touch())
    go = threading.Event()
    worker.start()
    for _ in range(200):
        threading.Thread(target=idle.wait).start()
    go.set()
    worker.join()
    idle.set()


def forks():
    if os.fork() == 0:
        touch()
        os._exit(0)
    os.wait()


def callbacks():
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    def compare(left, right):
        touch()
        return 0

    libc.qsort((ctypes.c_int * 2)(), 2, 4, compare)


def λόγος():
    touch()


def reuse():
    """Prints at how many addresses its 500 functions were."""
    addresses = set()
    for number in range(100, 600):
        scope = {"touch": touch}
        exec(f"def made{number}(): touch(2)\nmade{number}()", scope)
        addresses.add(id(scope.pop(f"made{number}").__code__))
    print(len(addresses))


def descend(depth):
    descend(depth - 1) if depth else touch()


def deep():
    descend(900)


def too_deep():
    sys.setrecursionlimit(5000)
    descend(2000)


def wait():
    print(flush=True)
    sys.stdin.readline()


for scene in sys.argv[1:]:
    globals()[scene]()
