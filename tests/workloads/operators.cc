// operators ROUNDS: each round takes 4 blocks of 4,000 bytes in all with `new`, and leaks one of 1,000.
#include <new>

#include "workload.h"

struct alignas(512) Aligned {
    char bytes[1024];
};

static void *volatile sink;
static volatile size_t too_much = ~0UL / 2;

static FRAME void leaks() { sink = new char[1000]; }

static FRAME void allocates() {
    delete[] static_cast<char *>(sink = new char[1000]);
    delete static_cast<Aligned *>(sink = new Aligned);
    operator delete(sink = operator new(976, std::nothrow));
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    for (int round = 0; round < static_cast<int>(number(argv[1])); round++) allocates(), leaks();
    try {
        sink = operator new(too_much);
    } catch (const std::bad_alloc &) {
        return 0;
    }
    return 99;
}
