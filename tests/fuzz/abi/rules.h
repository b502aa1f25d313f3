/* What fusestep.h says a call must refuse, written a second time. It shares no code with the library, and
 * does not depend on the order of its checks. */
#pragma once

#include "columns.h"
#include "footprint.h"

/* Sets of statuses. A call with a `fault` must return one of those or of `doubts`. Any other must return
 * FUSESTEP_OK or one of `doubts`, which are for where the header leaves the limit open. */
typedef struct {
    uint32_t faults, doubts;
} verdict;

static inline void require(verdict *v, bool holds, fusestep_status otherwise) {
    if (!holds) v->faults |= BIT(otherwise);
}

/* The context and the arguments' first fields. Nothing else may be read unless these pass. */
verdict judge_entry(const scene *s, uint32_t supported_isas);

/* Whether the count and the stride describe a column. */
bool table_is_readable(const scene *s);

/* The first column's shapes, which are all that fusestep_workspace_bytes looks at. */
verdict judge_first_column(const scene *s);

/* Options and tensors, and fills `f`. False if the scene has come to lie about the length of its indices. */
bool judge_table(const scene *s, footprint *f, verdict *v);

/* What a step reads only once it decides. For a table without faults. */
void judge_step_scalars(const scene *s, verdict *v);
