/* Sets fields of a valid call to awkward values, of which most are wrong. None of them lies about memory
 * in a way that the library could not notice: a count only shrinks, or grows past all belief. */
#pragma once

#include "input.h"

typedef enum {
    SIZE,      /* of a struct on its own, as uint32_t */
    ROW_SIZE,  /* of a struct in an array */
    FLAGS,     /* uint32_t */
    ENUM,      /* int32_t, or a small number */
    NDIM,      /* int32_t */
    NEW_FIELD, /* a byte past what the library knows */
    COUNT,     /* int64_t, of an array's structs */
    STRIDE,    /* size_t, of an array's structs */
    INTEGER,   /* int64_t */
    REAL,      /* double */
    SINGLE,    /* float */
    POINTER,
    ADDRESS, /* a tensor's data */
    TENSOR,  /* a place in a column, taken or not */
    FIELD_KINDS
} field_kind;

void forget_fields(void);
void offer(field_kind kind, void *field);

/* Offers a struct's size and its new fields, and sets the size. */
void offer_struct(field_kind size_kind, void *start, size_t known_size, size_t growth);

void spoil(input *in);
