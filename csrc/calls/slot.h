/* The state that an update rule keeps. */
#pragma once

#include <stdint.h>

/* How FUSESTEP_COMPACT may narrow a slot. The slots of a row that can be narrowed all have one width. */
typedef enum {
    FS_SIGNED,   /* to bfloat16, or to int8 codes */
    FS_POSITIVE, /* to bfloat16, or to uint8 codes */
    FS_EXACT     /* not at all */
} fs_slot_kind;

/* A slot is an array of state with the shape of its parameter. */
typedef struct {
    const char *name, *scales_name; /* of its two columns, for faults */
    fs_slot_kind kind;
    uint32_t group_flag; /* if not 0, only the groups with this flag have the slot */
} fs_slot;
