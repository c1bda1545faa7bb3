"""Three threads that take 60, 30 and 10% of the CPU time.

usage: split.py SECONDS
"""

import _thread
import sys
import time

SECONDS = float(sys.argv[1])


def burn(share):
    end = time.thread_time() + share * SECONDS
    while time.thread_time() < end:
        total = 0
        for number in range(5000):
            total += number % 7


class Shop:
    def sixty(self):
        burn(0.6)


def thirty():
    burn(0.3)


def ten():
    burn(0.1)


def run(function, done):
    function()
    done.release()


locks = [_thread.allocate_lock() for _ in range(2)]
for function, lock in zip([Shop().sixty, thirty], locks):
    lock.acquire()
    _thread.start_new_thread(run, (function, lock))
ten()
for lock in locks:
    lock.acquire()
