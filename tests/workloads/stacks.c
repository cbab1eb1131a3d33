/* stacks MODE [SIZE [DURATION]]: burns half a second under a stack that is hard to unwind. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "workload.h"

static double duration = 0.5;

static FRAME void work(void) { burn(duration); }

static FRAME void recurse(int depth) {
    volatile int kept = depth;
    if (kept > 1) recurse(depth - 1);
    else work();
    kept = 0;
}

/* Most of its pages are never touched, and so cannot be read. */
static FRAME void under_array(size_t bytes) {
    volatile char array[bytes + 1];
    array[0] = 1;
    work();
    array[0]++;
}

static FRAME void handler(int number) {
    (void)number;
    work();
}

static FRAME void interrupted(void) {
    CHECK(signal(SIGUSR1, handler) != SIG_ERR);
    raise(SIGUSR1);
}

static FRAME void empty_leaf(void) { count_to(20); }

/* Little more than a prologue and an epilogue. */
static FRAME void brief(void) {
    empty_leaf();
    empty_leaf();
}

static FRAME void calls_brief(void) { REPEAT_FOR(duration, for (int i = 0; i < 5000; i++) brief()); }

static FRAME void calls_library(int calls) { REPEAT_FOR(duration, for (int i = 0; i < calls; i++) CHECK(abs(i) >= 0)); }

static FRAME void reads_clock(void) { REPEAT_FOR(duration, for (int i = 0; i < 2000; i++) seconds_of(CLOCK_MONOTONIC_COARSE)); }

static FRAME void coroutine(void) { work(); }

static FRAME void starts_coroutine(void) {
    static ucontext_t outer, inner;
    CHECK(getcontext(&inner) == 0);
    inner.uc_stack.ss_size = 1 << 20;
    inner.uc_stack.ss_sp = mmap(NULL, 2 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    inner.uc_link = &outer;
    makecontext(&inner, coroutine, 0);
    CHECK(swapcontext(&outer, &inner) == 0);
}

static FRAME void *thread(void *name) {
    pthread_setname_np(pthread_self(), name);
    work();
    return NULL;
}

static FRAME void starts_threads(void) {
    pthread_t threads[2];
    CHECK(pthread_create(&threads[0], NULL, thread, "left") == 0);
    CHECK(pthread_create(&threads[1], NULL, thread, "right") == 0);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
}

/* Its frame address is an expression that jumps back to its own start. */
static FRAME void looping_unwind_data(void) {
    __asm__ volatile(".cfi_remember_state\n.cfi_escape 0x0f, 3, 0x2f, 0xfd, 0xff");
    work();
    __asm__ volatile(".cfi_restore_state");
}

/* Claims to have no caller. */
static FRAME void lying_unwind_data(void) {
#ifdef __aarch64__
    __asm__ volatile(".cfi_remember_state\n.cfi_undefined 30");
#else
    __asm__ volatile(".cfi_remember_state\n.cfi_undefined 16");
#endif
    work();
    __asm__ volatile(".cfi_restore_state");
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    int size = argc > 2 ? (int)number(argv[2]) : 0;
    if (argc > 3) duration = number(argv[3]);
    if (is(argv[1], "recursion")) recurse(size);
    else if (is(argv[1], "array")) under_array((size_t)size);
    else if (is(argv[1], "signal")) interrupted();
    else if (is(argv[1], "brief")) calls_brief();
    else if (is(argv[1], "library")) calls_library(size);
    else if (is(argv[1], "clock")) reads_clock();
    else if (is(argv[1], "coroutine")) starts_coroutine();
    else if (is(argv[1], "threads")) starts_threads();
    else if (is(argv[1], "bad-unwind-data")) looping_unwind_data(), lying_unwind_data(), work();
    else return 99;
    return 0;
}
