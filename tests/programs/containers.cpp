// Like the workload `allocations`, with C++'s containers and operators.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <new>
#include <string>
#include <thread>
#include <vector>

static thread_local long allocated, in_use;

template <class T> struct Counting : std::allocator<T> {
    template <class U> struct rebind { using other = Counting<U>; };
    Counting() = default;
    template <class U> Counting(const Counting<U> &) {}
    T *allocate(size_t count) {
        allocated += count * sizeof(T), in_use += count * sizeof(T);
        return std::allocator<T>::allocate(count);
    }
    void deallocate(T *block, size_t count) {
        in_use -= count * sizeof(T);
        std::allocator<T>::deallocate(block, count);
    }
};

using Text = std::basic_string<char, std::char_traits<char>, Counting<char>>;
using Table = std::map<long, Text, std::less<long>, Counting<std::pair<const long, Text>>>;
struct alignas(128) Line { char bytes[256]; };

static long scale;
static void *volatile sink;
alignas(Table) static char table[sizeof(Table)];

#define SCENE extern "C" __attribute__((noinline)) void

SCENE fills_a_map() {
    Table &entries = *new (table) Table;
    for (long key = 0; key < 4 * scale; key++) entries.emplace(key, Text(200, 'x'));
    for (long key = 0; key < 4 * scale; key += 2) entries.erase(key);
}

SCENE grows_vectors() {
    for (long round = 0; round < scale; round++) {
        std::vector<int, Counting<int>> numbers;
        for (int number = 0; number < 200; number++) numbers.push_back(number);
        sink = numbers.data();
    }
}

SCENE uses_operators() {
    for (long round = 0; round < scale; round++) {
        sink = new Line, sink = new (std::nothrow) char[100];
        delete static_cast<Line *>(sink = new Line);
        delete[] static_cast<long *>(sink = new long[50]);
    }
    allocated = 1012 * scale, in_use = 356 * scale;
}

static void run(const char *name, void (*scene)()) {
    long figures[2];
    std::thread([&] { allocated = in_use = 0, scene(), figures[0] = allocated, figures[1] = in_use; }).join();
    std::printf("%s %ld %ld\n", name, figures[0], figures[1]);
}

int main(int, char **arguments) {
    scale = std::atol(arguments[1]);
    // mimalloc's operators end the process instead.
    if (!std::getenv("NEVER_THROWS")) try {
        sink = new char[scale << 47];
        return 1;
    } catch (const std::bad_alloc &) {}
    run("fills_a_map", fills_a_map);
    run("grows_vectors", grows_vectors);
    run("uses_operators", uses_operators);
}
