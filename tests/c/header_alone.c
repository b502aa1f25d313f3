/* The public header needs nothing before it, and may be included twice. */
#include "fusestep.h"

#include "fusestep.h"
