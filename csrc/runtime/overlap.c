#include "runtime/overlap.h"

#include <string.h>

#include "runtime/lattice.h"
#include "runtime/layout.h"

/* A tensor's bytes as a set: a run of `run` bytes from `low`, repeated along each term, shortest first. */
typedef struct {
    uintptr_t low;
    int64_t run;
    int count;
    fs_term terms[FS_MAX_NDIM];
} footprint;

static void find_footprint(const fusestep_tensor *tensor, footprint *f) {
    int order[FS_MAX_NDIM], axes = fs_memory_order(tensor, order);
    f->low = (uintptr_t)tensor->data;
    f->run = fs_dtype_bytes(tensor->dtype);
    f->count = 0;
    for (int i = 0; i < axes; i++) {
        int64_t stride = fs_stride(tensor, order[i]), steps = tensor->shape[order[i]] - 1;
        if (stride < 0) f->low -= (uintptr_t)(-stride * steps);
        stride = fs_magnitude(stride);
        if (f->count == 0 && stride <= f->run)
            f->run += stride * steps;
        else
            f->terms[f->count++] = (fs_term){stride, steps};
    }
}

/* The bytes from the first to the last, under the first `count` terms. */
static int64_t span_of(const footprint *f, int count) {
    int64_t span = f->run;
    for (int i = 0; i < count; i++) span += f->terms[i].stride * f->terms[i].steps;
    return span;
}

fusestep_status fs_overlaps_itself(const fusestep_tensor *tensor) {
    if (fs_is_contiguous(tensor)) return FUSESTEP_OK;
    int order[FS_MAX_NDIM], axes = fs_memory_order(tensor, order);
    int64_t item = fs_dtype_bytes(tensor->dtype), inner_reach = 0;
    fs_term inner[FS_MAX_NDIM], terms[FS_MAX_NDIM];
    /* Two elements collide if, along the longest stride in which they differ, one or more steps forward
     * can be undone to within an item by steps either way along the shorter ones. */
    for (int i = 0; i < axes; i++) {
        int64_t stride = fs_magnitude(fs_stride(tensor, order[i])), steps = tensor->shape[order[i]] - 1;
        if (stride < item) return FUSESTEP_OVERLAP;
        if (stride < inner_reach + item) {
            memcpy(terms, inner, i * sizeof *terms);
            terms[i] = (fs_term){stride, steps - 1};
            FS_TRY(
                fs_reaches(terms, i + 1, inner_reach - stride - item + 1, inner_reach - stride + item - 1));
        }
        inner[i] = (fs_term){stride, 2 * steps};
        inner_reach += stride * steps;
    }
    return FUSESTEP_OK;
}

/* Walks `a` up from its first run and `b` down from its last, so that all strides count one way. */
static fusestep_status overlap_of(const fusestep_tensor *tensor_a, const fusestep_tensor *tensor_b) {
    footprint a, b;
    find_footprint(tensor_a, &a);
    find_footprint(tensor_b, &b);
    uintptr_t b_high = b.low + (uintptr_t)span_of(&b, b.count);
    if (b_high <= a.low || a.low + (uintptr_t)span_of(&a, a.count) <= b.low) return FUSESTEP_OK;
    fs_term terms[2 * FS_MAX_NDIM];
    memcpy(terms, a.terms, a.count * sizeof *terms);
    memcpy(terms + a.count, b.terms, b.count * sizeof *terms);
    int64_t distance = (int64_t)(b_high - a.low);
    return fs_reaches(terms, a.count + b.count, distance - b.run - a.run + 1, distance - 1);
}

/* Merge sort, since it needs no heap and a column's addresses tend to come in order. */
static void sort_by_address(fs_extent *extents, int64_t count, fs_extent *spare) {
    if (count < 2) return;
    int64_t half = count / 2;
    sort_by_address(extents, half, spare);
    sort_by_address(extents + half, count - half, spare);
    if (extents[half - 1].low <= extents[half].low) return;
    memcpy(spare, extents, half * sizeof *extents);
    for (int64_t left = 0, right = half, to = 0; left < half; to++)
        extents[to] =
            right < count && extents[right].low < spare[left].low ? extents[right++] : spare[left++];
}

/* The columns of one matrix all span nearly the whole of it, and would have to be compared in pairs.
 * Modulo the row stride they lie side by side. So this drops each tensor's longest remaining stride and
 * takes addresses modulo what divides those: tensors that are apart afterwards were apart before. */
static bool fold(fs_extent *cluster, int64_t count) {
    footprint f;
    int64_t period = 0;
    for (int64_t i = 0; i < count; i++) {
        find_footprint(cluster[i].tensor, &f);
        int remaining = f.count - cluster[i].folded_axes;
        if (remaining > 0) period = fs_gcd(f.terms[remaining - 1].stride, period);
    }
    if (period == 0) return false;
    uintptr_t origin = cluster[0].low;
    /* The first round only makes sure that no tensor would straddle the period. */
    for (int commits = 0; commits < 2; commits++)
        for (int64_t i = 0; i < count; i++) {
            find_footprint(cluster[i].tensor, &f);
            int folded = cluster[i].folded_axes + (cluster[i].folded_axes < f.count);
            uintptr_t low = (cluster[i].low - origin) % (uintptr_t)period;
            uintptr_t high = low + (uintptr_t)span_of(&f, f.count - folded);
            if (high > (uintptr_t)period) return false;
            if (commits)
                cluster[i].low = low, cluster[i].high = high, cluster[i].folded_axes = (uint8_t)folded;
        }
    return true;
}

static fusestep_status compare_pairs(const fs_extent *cluster, int64_t count, fs_extent culprits[2]) {
    for (const fs_extent *a = cluster; a < cluster + count; a++)
        for (const fs_extent *b = cluster; a->written && b < cluster + count && b->low < a->high; b++) {
            if (b->high <= a->low || (b->written && b >= a)) continue;
            fusestep_status status = overlap_of(a->tensor, b->tensor);
            if (status == FUSESTEP_OK) continue;
            culprits[0] = *a;
            culprits[1] = *b;
            return status;
        }
    return FUSESTEP_OK;
}

static fusestep_status search(fs_extent *extents, int64_t count, fs_extent *spare, fs_extent culprits[2]) {
    sort_by_address(extents, count, spare);
    for (int64_t first = 0, end; first < count; first = end) {
        uintptr_t high = extents[first].high;
        bool written = extents[first].written;
        for (end = first + 1; end < count && extents[end].low < high; end++) {
            if (extents[end].high > high) high = extents[end].high;
            written |= extents[end].written;
        }
        fs_extent *cluster = extents + first;
        if (end - first == 1 || !written) continue;
        FS_TRY(fold(cluster, end - first) ? search(cluster, end - first, spare, culprits)
                                          : compare_pairs(cluster, end - first, culprits));
    }
    return FUSESTEP_OK;
}

fusestep_status fs_find_overlap(fs_extent *extents, int64_t count, fs_extent culprits[2]) {
    return search(extents, count, extents + count, culprits);
}
