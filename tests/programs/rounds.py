"""Three functions that take 60, 30 and 10% of the time, for ever. Prints a line when it starts.

usage: rounds.py [thread | greenlet | subinterpreter]
"""

import sys
import time


def burn(units):
    total = 0
    for number in range(unit * units):
        total += number % 7  # the work


class Shop:
    def sixty(self):
        burn(6)


def thirty():
    burn(3)


def ten():
    burn(1)


def serve(pause=int):
    global unit
    print(flush=True)
    while True:
        # Rounds of a fixed length could run in lockstep with the sampling timer.
        unit = 1500 + time.perf_counter_ns() % 3001
        Shop().sixty()
        thirty()
        pause()
        ten()


def outside():
    if sys.argv[1:] == ["thread"]:
        import threading

        threading.Thread(target=serve).start()
    elif sys.argv[1:] == ["greenlet"]:
        from greenlet import getcurrent, greenlet

        workers = [greenlet(serve), greenlet(serve)]
        while True:
            for worker in workers:
                worker.switch(getcurrent().switch)
    elif sys.argv[1:] == ["subinterpreter"]:
        import _xxsubinterpreters as interpreters

        source = f"import sys; sys.argv = ['']; exec(compile(open({__file__!r}).read(), 'rounds.py', 'exec'))"
        interpreters.run_string(interpreters.create(), source)
    else:
        serve()


outside()
