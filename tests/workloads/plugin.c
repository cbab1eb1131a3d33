/* Built twice, under two names of the same length, so that both libraries have the same layout. */
#include "workload.h"

#ifndef NAME
#define NAME first_work
#endif

static FRAME void NAME(double seconds) { burn(seconds); }

void plugin(double seconds) { NAME(seconds); }
