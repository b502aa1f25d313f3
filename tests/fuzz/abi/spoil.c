#include "spoil.h"

#include <float.h>
#include <math.h>

enum { MAX_FIELDS = 1 << 13 };

static void *fields[FIELD_KINDS][MAX_FIELDS];
static int field_counts[FIELD_KINDS];

void forget_fields(void) {
    for (int kind = 0; kind < FIELD_KINDS; kind++) field_counts[kind] = 0;
}

void offer(field_kind kind, void *field) {
    CHECK(field_counts[kind] < MAX_FIELDS);
    fields[kind][field_counts[kind]++] = field;
}

void offer_struct(field_kind size_kind, void *start, size_t known_size, size_t growth) {
    *(uint32_t *)start = (uint32_t)(known_size + growth);
    offer(size_kind, start);
    if (!growth) return;
    offer(NEW_FIELD, (char *)start + known_size);
    offer(NEW_FIELD, (char *)start + known_size + growth - 1);
}

static void *any_field(input *in, field_kind kind) {
    int index = below(in, 256);
    if (field_counts[kind] > 256) index += 256 * below(in, 256);
    return fields[kind][index % field_counts[kind]];
}

/* Near the old value, or near a power of two, where the sums and products of the checks overflow. */
static uint64_t awkward_integer(input *in, uint64_t old) {
    static const int exponents[] = {63, 62, 61, 60, 59, 58, 57, 56, 53, 40, 32, 31, 24, 16, 5, 0};
    const uint64_t bases[] = {old, old, -old, 0, UINT64_C(1) << PICK(in, exponents)};
    const int64_t nudges[] = {-1, 1, 0, -2, 2, -4, 4, -8, 8};
    uint64_t base = PICK(in, bases), value = base + (uint64_t)PICK(in, nudges);
    return one_in(in, 4) ? -value : value;
}

static double awkward_real(input *in) {
    static const double reals[] = {NAN,      INFINITY,  -INFINITY,  -1,          -0.0,    0,
                                   1,        0x1p-1074, -0x1p-1074, 1 - 0x1p-53, FLT_MAX, 0x1p128,
                                   DBL_MAX,  0x1p-149,  0.5,        0x1p24,      0x1p63,  -0x1p-22,
                                   -0x1p-21, -1e-9,     -1e-10,     1e-15,       9e-16,   1e-150};
    return PICK(in, reals);
}

static void spoil_size(input *in, uint32_t *size, bool in_an_array) {
    const uint32_t shorter = *size < 8 ? 0 : *size - 8, sizes[] = {shorter, *size - (*size > 0), 0, 4};
    const bool was_too_large = *size > INT32_MAX;
    *size = in_an_array && (was_too_large || one_in(in, 4)) ? UINT32_MAX : PICK(in, sizes);
}

/* Another tensor's address, or one near an end of the address space, give or take a few bytes. */
static void spoil_address(input *in, uintptr_t *address) {
    const uintptr_t other = *(uintptr_t *)any_field(in, ADDRESS), bases[] = {other, other, *address, 0};
    const uintptr_t base = PICK(in, bases);
    *address = base + (uintptr_t)(int8_t)below(in, 256);
}

/* Swapping, unlike copying, adds no overlap that could hide the mistake. */
static void spoil_place(input *in, fusestep_tensor *tensor) {
    fusestep_tensor *other = one_in(in, 2) ? any_field(in, TENSOR) : &(fusestep_tensor){0};
    const fusestep_tensor moved = *other;
    *other = *tensor;
    *tensor = moved;
}

void spoil(input *in) {
    static const field_kind common[] = {INTEGER, INTEGER, INTEGER, ADDRESS, ADDRESS,
                                        REAL,    POINTER, ENUM,    TENSOR,  FLAGS};
    static const int32_t enums[] = {-1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 31, 32, 1024, 1025, INT32_MAX, INT32_MIN};
    static const size_t strides[] = {0, 8, 24, 41, 60, (size_t)1 << 63, SIZE_MAX - 7, SIZE_MAX};
    const field_kind kind = below(in, 2) ? PICK(in, common) : (field_kind)below(in, FIELD_KINDS);
    if (!field_counts[kind]) return;
    void *field = any_field(in, kind);
    switch (kind) {
    case SIZE:
    case ROW_SIZE: spoil_size(in, field, kind == ROW_SIZE); break;
    case FLAGS: *(uint32_t *)field ^= 1u << (one_in(in, 8) ? below(in, 32) : below(in, 8)); break;
    case ENUM: *(int32_t *)field = PICK(in, enums); break;
    case NDIM: {
        const int32_t old = *(int32_t *)field,
                      ndims[] = {old > 0 && old <= 64 ? old - 1 : 0, 0, -1, 65, INT32_MAX};
        *(int32_t *)field = PICK(in, ndims);
        break;
    }
    case NEW_FIELD: *(uint8_t *)field = (uint8_t)(1 << below(in, 8)); break;
    case COUNT: {
        const int64_t old = *(int64_t *)field;
        const int64_t counts[] = {
            old > 0 && old < 100 ? old - 1 : 0, 0, -1, INT64_MIN, INT64_MAX, INT64_C(1) << 61};
        *(int64_t *)field = PICK(in, counts);
        break;
    }
    case STRIDE: *(size_t *)field = PICK(in, strides); break;
    case INTEGER: *(uint64_t *)field = awkward_integer(in, *(uint64_t *)field); break;
    case REAL: *(double *)field = awkward_real(in); break;
    case SINGLE: *(float *)field = (float)awkward_real(in); break;
    case POINTER: *(void **)field = NULL; break;
    case TENSOR: spoil_place(in, field); break;
    default: spoil_address(in, field);
    }
}
