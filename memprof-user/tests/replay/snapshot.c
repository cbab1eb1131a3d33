/* Captures its own registers and stack in two functions, as a sample would, and prints them.
 * Each line is: the stack's base address, its top, the words of pt_regs, and the words of the stack. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#define FRAME __attribute__((noinline))

static uintptr_t top;
static uint64_t copy[8192];

static ucontext_t context;

static FRAME void print_snapshot(void) {
    static uint64_t registers[34];
#ifdef __aarch64__
    memcpy(registers, context.uc_mcontext.regs, 31 * sizeof(uint64_t));
    uintptr_t sp = registers[31] = context.uc_mcontext.sp;
    registers[32] = context.uc_mcontext.regs[30];
#else
    registers[4] = (uint64_t)context.uc_mcontext.gregs[REG_RBP];
    registers[16] = (uint64_t)context.uc_mcontext.gregs[REG_RIP];
    uintptr_t sp = registers[19] = (uint64_t)context.uc_mcontext.gregs[REG_RSP];
#endif
    uintptr_t base = sp & ~(uintptr_t)4095;
    size_t words = ((top | 4095) + 1 - base) / sizeof(uint64_t);
    memcpy(copy, (void *)base, words * sizeof(uint64_t)); // NOLINT(performance-no-int-to-ptr)
    printf("%lu %lu", base, top);
    for (size_t i = 0; i < 34; i++) printf(" %lu", registers[i]);
    for (size_t i = 0; i < words; i++) printf(" %lu", copy[i]);
    printf("\n");
}

static FRAME void flowing(void) { getcontext(&context), print_snapshot(); }
static FRAME void stalled(void) { getcontext(&context), print_snapshot(); }

static FRAME void parent(void) {
    flowing();
    stalled();
}

int main(int argc, char **argv) {
    char byte;
    top = (uintptr_t)argv;
    parent();
    fflush(stdout);
    /* Stays until the test has read its mappings. */
    return argc + (int)read(0, &byte, 1);
}
