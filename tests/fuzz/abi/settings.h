/* The entry points that take no table. */
#pragma once

#include "input.h"

void try_settings(input *in);
