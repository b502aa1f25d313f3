/* A traced rule as a rule of the step. */
#include "calls/traced.h"

#include "calls/step.h"
#include "runtime/validate.h"

static const fs_traced_group *traced(const fusestep_group *group) { return (const fs_traced_group *)group; }

/* Python's, which has the sign of the divisor. */
static double modulo(double a, double b) {
    const double rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* As in NumPy, NaN passes through the sign, the minimum and the maximum. */
static double result_of(fs_op op, double a, double b, double c) {
    switch (op) {
    case FS_OP_ADD: return a + b;
    case FS_OP_SUBTRACT: return a - b;
    case FS_OP_MULTIPLY: return a * b;
    case FS_OP_DIVIDE: return a / b;
    case FS_OP_NEGATIVE: return -a;
    case FS_OP_SQRT: return sqrt(a);
    case FS_OP_ABSOLUTE: return fabs(a);
    case FS_OP_SIGN: return isnan(a) ? a : (a > 0) - (a < 0);
    case FS_OP_MINIMUM: return a < b || isnan(a) ? a : b;
    case FS_OP_MAXIMUM: return a > b || isnan(a) ? a : b;
    case FS_OP_LESS: return a < b;
    case FS_OP_LESS_EQUAL: return a <= b;
    case FS_OP_EQUAL: return a == b;
    case FS_OP_NOT_EQUAL: return a != b;
    case FS_OP_WHERE: return a != 0 ? b : c;
    case FS_OP_EXP: return exp(a);
    case FS_OP_LOG: return log(a);
    case FS_OP_REMAINDER: return modulo(a, b);
    case FS_OP_FLOOR_DIVIDE: return b == 0 ? a / b : rint((a - modulo(a, b)) / b);
    default: return pow(a, b);
    }
}

static void set_coefficients(double coefficients[FS_MAX_COEFFICIENTS], bool single,
                             const fusestep_group *group, int64_t step) {
    (void)single;
    const fs_program *program = traced(group)->program;
    double results[FS_MAX_INSTRUCTIONS];
    for (int i = 0; i < program->length; i++) {
        const fs_instruction *instruction = &program->instructions[i];
        const int32_t *at = instruction->operands;
        switch (instruction->op) {
        case FS_OP_CONSTANT: results[i] = instruction->literal; break;
        case FS_OP_STEP: results[i] = (double)step; break;
        case FS_OP_LR: results[i] = fs_settled_rate(*group->lr); break;
        case FS_OP_HYPER: results[i] = traced(group)->values[(int)instruction->literal]; break;
        default: results[i] = result_of(instruction->op, results[at[0]], results[at[1]], results[at[2]]);
        }
    }
    for (int i = 0; i < program->coefficient_count; i++) coefficients[i] = results[program->coefficients[i]];
}

static int32_t program_of(const fusestep_group *group) { return traced(group)->program->id; }

static fusestep_status run_traced(fs_job *job) {
    static const char *const names[FS_MAX_SLOTS][2] = {{"slots[0]", "scales[0]"},
                                                       {"slots[1]", "scales[1]"},
                                                       {"slots[2]", "scales[2]"},
                                                       {"slots[3]", "scales[3]"}};
    const fs_traced_args *args = job->args;
    fs_rule rule = {.slot_count = args->slot_count,
                    .coefficient_count = FS_MAX_COEFFICIENTS,
                    .check_group = fs_adamw.check_group,
                    .check_precision = fs_adamw.check_precision,
                    .set_coefficients = set_coefficients,
                    .program_of = program_of};
    fs_rule_state state = {.rule = &rule};
    for (int k = 0; k < args->slot_count; k++) {
        rule.slots[k] = (fs_slot){names[k][0], names[k][1], args->kinds[k], FS_FIRST_SLOT_FLAG << k};
        rule.group_flags |= rule.slots[k].group_flag;
        state.slots[k] = args->slots[k], state.scales[k] = args->scales[k];
    }
    fs_bind_step(job, state);
    return fs_run_step(job, *(const uint32_t *)job->detail);
}

fusestep_status fs_traced_step(const fs_traced_args *args, uint32_t phases, const fusestep_context *context) {
    return fs_enter(args, sizeof args->step, FS_STEP_FLAGS, context, run_traced, &phases);
}
