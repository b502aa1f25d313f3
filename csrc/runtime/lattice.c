#include "runtime/lattice.h"

#include "runtime/fault.h"
#include "runtime/layout.h"

enum { MAX_TRIES = 1 << 22 };

typedef struct {
    const fs_term *terms;
    int count;
    /* Of the terms from each place on: the largest sum, and what divides every sum. */
    int64_t reach[2 * FS_MAX_NDIM + 1], divisor[2 * FS_MAX_NDIM + 1];
    int64_t tries_left;
} search;

static fusestep_status descend(search *s, int place, int64_t low, int64_t high) {
    if (high < 0 || low > s->reach[place]) return FUSESTEP_OK;
    if (low <= 0) return FUSESTEP_OVERLAP;
    if (high / s->divisor[place] * s->divisor[place] < low) return FUSESTEP_OK;

    fs_term term = s->terms[place];
    int64_t needed = low - s->reach[place + 1];
    int64_t first = needed > 0 ? (needed + term.stride - 1) / term.stride : 0;
    for (int64_t steps = first; steps <= term.steps && steps <= high / term.stride; steps++) {
        if (--s->tries_left < 0) return FUSESTEP_MAY_OVERLAP;
        FS_TRY(descend(s, place + 1, low - steps * term.stride, high - steps * term.stride));
    }
    return FUSESTEP_OK;
}

/* Longest first leaves few choices at each level. Views of one array have equal strides, which merge. */
static int sort_and_merge(fs_term *terms, int count) {
    for (int i = 1; i < count; i++)
        for (int j = i; j > 0 && terms[j].stride > terms[j - 1].stride; j--) {
            fs_term shorter = terms[j - 1];
            terms[j - 1] = terms[j];
            terms[j] = shorter;
        }
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (kept > 0 && terms[kept - 1].stride == terms[i].stride)
            terms[kept - 1].steps += terms[i].steps;
        else
            terms[kept++] = terms[i];
    return kept;
}

fusestep_status fs_reaches(fs_term *terms, int count, int64_t low, int64_t high) {
    search s;
    s.terms = terms;
    s.count = sort_and_merge(terms, count);
    s.tries_left = MAX_TRIES;
    s.reach[s.count] = s.divisor[s.count] = 0;
    for (int place = s.count - 1; place >= 0; place--) {
        s.reach[place] = s.reach[place + 1] + terms[place].stride * terms[place].steps;
        s.divisor[place] = fs_gcd(terms[place].stride, s.divisor[place + 1]);
    }
    return descend(&s, 0, low, high);
}
