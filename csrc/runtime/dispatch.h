/* Chooses the instruction set at run time. */
#pragma once

#include <stdbool.h>

#include "fusestep.h"

/* The bits 1 << isa. */
uint32_t fs_supported_isas(void);

/* FUSESTEP_ISA if it is set, or else the best supported. */
fusestep_status fs_default_isa(int32_t *isa, fusestep_fault *fault);
