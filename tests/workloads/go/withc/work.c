#include "../../workload.h"

void backInGo(void);

/* It uses the frame pointer's register for something else, as optimised C does. */
static FRAME void c_leaf(void) {
#ifdef __x86_64__
    __asm__ volatile("xor %%ebp, %%ebp" ::: "rbp");
#endif
    burn(0.5);
}

void in_c(void) {
    c_leaf();
    count_to(1);
}

void calls_back(void) { backInGo(); }
