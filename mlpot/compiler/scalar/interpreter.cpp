// Runs a plan: stages of like terms, each a short list of operations on blocks of lanes, and stages of sums.
// It follows lanes.h and the names of the operations. Integers and flags are held as doubles.

struct Table { const double *values; long size; };

// An operand is a place in memory. If that is odd, it is one less, and moves on with the block.
struct Instruction { int code, target, operands[3], detail; };

// Term k puts its value at `values + k`. With no instructions, it is the sum of the links from
// `bounds[first + k]` to the next bound. Otherwise, its j-th slope is by the value at `links[first + j width + k]`.
struct Stage { int count, width, values, first, slopes, slope_count, start, stop; };

struct Plan {
    double *memory, *adjoints;
    const Stage *stages;
    const Instruction *instructions;
    const int *links, *bounds, *summands;
    const double *weights;
    const Table *tables;
    const int *guards;
    const double *guarded_values;
    const int *outputs;
    double *results;
    long stage_count, guard_count, output_count, value_count, first_input_size;
};

#define EACH(code, value) \
    case code: \
        for (int k = 0; k < count; k++) { const V x = a[k], y = b[k], z = c[k]; out[k] = (value); } \
        return true;
#define FLAG(condition) ((condition) ? real(1) : real(0))
#define IN_C(name) case op_##name: function = __builtin_##name; break;
#define EACH_NUMBER for (int k = 0; k < count * LANES; k++)

// On `count` vectors. False for an index that is out of range, or an integer that a double cannot hold.
static bool apply(int code, int detail, int count, V *out, const V *a, const V *b, const V *c, const Table *tables) {
    double *to = (double *)out, (*function)(double);
    const double *first = (const double *)a, *second = (const double *)b;
    I faults = {};
    switch (code) {
        EACH(op_copy, x) EACH(op_neg, -x) EACH(op_abs, v_abs(x)) EACH(op_sign, v_sign(x))
        EACH(op_add, x + y) EACH(op_sub, x - y) EACH(op_mul, x * y) EACH(op_div, x / y)
        EACH(op_reciprocal, 1 / x) EACH(op_sqrt, v_sqrt(x)) EACH(op_rsqrt, 1 / v_sqrt(x))
        EACH(op_maximum, v_max(x, y)) EACH(op_minimum, v_min(x, y)) EACH(op_copysign, v_copysign(x, y))
        EACH(op_eq, FLAG(x == y)) EACH(op_ne, FLAG(x != y)) EACH(op_lt, FLAG(x < y))
        EACH(op_le, FLAG(x <= y)) EACH(op_gt, FLAG(x > y)) EACH(op_ge, FLAG(x >= y))
        EACH(op_where, x != 0 ? y : z)
        EACH(op_and, to_real(truncated(x) & truncated(y)))
        EACH(op_or, to_real(truncated(x) | truncated(y)))
        EACH(op_xor, to_real(truncated(x) ^ truncated(y)))
        EACH(op_to_i, to_real(truncated(x)))
        EACH(op_floor, v_floor(x)) EACH(op_ceil, v_ceil(x)) EACH(op_trunc, v_trunc(x)) EACH(op_round, v_round(x))
        EACH(op_fmod, v_fmod(x, y)) EACH(op_remainder, v_remainder(x, y))
        EACH(op_floor_divide, v_floor_divide(x, y)) EACH(op_trunc_divide, v_trunc_divide(x, y))
        EACH(op_exp, v_exp<true>(x)) EACH(op_sigmoid, v_sigmoid(x)) EACH(op_sin, v_sin<true>(x)) EACH(op_cos, v_cos<true>(x))
        EACH(op_quick_log, v_log<false>(x)) EACH(op_quick_pow, v_pow<false>(x, y))
        // A slope that is masked, or that leads nowhere, may be infinite.
        EACH(op_chain, (x == 0) | (y == 0) ? real(0) : x * y)
        EACH(op_finite_or_zero, v_abs(x) < INF ? x : real(0))
        EACH(op_share, x > y ? real(1) : x == y ? real(0.5) : real(0))
    case op_fixed_pow:
        if (detail == 2) return apply(op_mul, 0, count, out, a, a, a, tables);
        for (int k = 0; k < count; k++) {
            V base = a[k], power = real(1);
            for (int rest = detail < 0 ? -detail : detail; rest; rest /= 2, base *= base)
                if (rest % 2) power *= base;
            out[k] = detail < 0 ? 1 / power : power;
        }
        return true;
    case op_whole:
        for (int k = 0; k < count; k++) faults |= ~(v_abs(out[k] = a[k]) < 2 * ALL_WHOLE);
        return !any(faults);
    case op_offset:
        for (int k = 0; k < count; k++) out[k] = to_real(checked(truncated(a[k]), detail, faults));
        return !any(faults);
    case op_lookup:
        EACH_NUMBER to[k] = tables[detail].values[(long)first[k]];
        return true;
    case op_search_left:
    case op_search_right:
        for (int k = 0; k < count; k++)
            out[k] = to_real(v_search(tables[detail].values, tables[detail].size, a[k], code == op_search_right));
        return true;
    case op_pow: EACH_NUMBER to[k] = __builtin_pow(first[k], second[k]); return true;
    case op_atan2: EACH_NUMBER to[k] = __builtin_atan2(first[k], second[k]); return true;
        IN_C(exp2) IN_C(expm1) IN_C(log) IN_C(log2) IN_C(log10) IN_C(log1p) IN_C(tan) IN_C(asin) IN_C(acos) IN_C(atan)
        IN_C(sinh) IN_C(cosh) IN_C(tanh) IN_C(asinh) IN_C(acosh) IN_C(atanh) IN_C(erf) IN_C(erfc)
    default: return false;
    }
    EACH_NUMBER to[k] = function(first[k]);
    return true;
}

static bool compute_terms(const Plan &plan, const Stage &stage) {
    double *memory = plan.memory;
    bool is_sound = true;
    for (int start = 0; start < stage.count; start += BLOCK) {
        const int count = ((stage.count - start < BLOCK ? stage.count - start : BLOCK) + LANES - 1) / LANES;
        auto at = [=](int place) { return (V *)(memory + (place & ~1) + (place & 1) * start); };
        for (const Instruction *i = plan.instructions + stage.start; i < plan.instructions + stage.stop; i++) {
            V *out = at(i->target);
            if (i->code == op_input) {
                const int *links = plan.links + stage.first + i->detail * stage.width + start;
#pragma GCC unroll 4
                EACH_NUMBER ((double *)out)[k] = memory[links[k]];
            } else if (!apply(i->code, i->detail, count, out, at(i->operands[0]), at(i->operands[1]), at(i->operands[2]), plan.tables))
                is_sound = false;
        }
    }
    return is_sound;
}

static void compute_sums(const Plan &plan, const Stage &stage) {
    const int *bounds = plan.bounds + stage.first;
    auto term = [&](int k) { return plan.weights[k] * plan.memory[plan.summands[k]]; };
    for (int sum = 0; sum < stage.count; sum++) {
        double a = 0, b = 0, c = 0, d = 0;
        int k = bounds[sum];
        for (; k + 4 <= bounds[sum + 1]; k += 4) a += term(k), b += term(k + 1), c += term(k + 2), d += term(k + 3);
        for (; k < bounds[sum + 1]; k++) a += term(k);
        plan.memory[stage.values + sum] = (a + b) + (c + d);
    }
}

// Several slopes at a time, since terms in a row often add to one place, and would wait for each other.
template <int SLOPES> static void pass_back(const Plan &plan, const Stage &stage, int first) {
    const long width = stage.width, count = stage.count;
    const int *links = plan.links + stage.first + first * width;
    const double *slopes = plan.memory + stage.slopes + first * width, *own = plan.adjoints + stage.values;
    double *adjoints = plan.adjoints;
    for (long k = 0; k < count; k++)
        if (const double adjoint = own[k]; adjoint != 0)
#pragma GCC unroll 6
            for (int j = 0; j < SLOPES; j++) adjoints[links[j * width + k]] += adjoint * slopes[j * width + k];
}

static void pass_back_sums(const Plan &plan, const Stage &stage) {
    const int *bounds = plan.bounds + stage.first, *summands = plan.summands;
    const double *weights = plan.weights;
    double *adjoints = plan.adjoints;
    for (int sum = 0; sum < stage.count; sum++)
        if (const double adjoint = adjoints[stage.values + sum]; adjoint != 0)
            for (int k = bounds[sum], stop = bounds[sum + 1]; k < stop; k++) adjoints[summands[k]] += adjoint * weights[k];
}

// The stages from `start` to `stop`. A fault does not end it, since a failed guard may be its cause.
extern "C" int forward(const Plan &plan, long start, long stop) {
    int status = DONE;
    for (const Stage *stage = plan.stages + start; stage < plan.stages + stop; stage++)
        if (stage->start == stage->stop) compute_sums(plan, *stage);
        else if (!compute_terms(plan, *stage)) status = NOT_FINITE;
    return status;
}

// Checks the guards, leaves the outputs in `results`, and starts the adjoints of minus their sum.
extern "C" int turn(const Plan &plan) {
    for (long k = 0; k < plan.guard_count; k++)
        if (plan.memory[plan.guards[k]] != plan.guarded_values[k]) return GUARD_FAILED;
    __builtin_memset(plan.adjoints, 0, plan.value_count * sizeof(double));
    double total = 0;
    for (long k = 0; k < plan.output_count; k++) {
        total += plan.results[k] = plan.memory[plan.outputs[k]];
        plan.adjoints[plan.outputs[k]] -= 1;
    }
    return __builtin_isfinite(total) ? DONE : NOT_FINITE;
}

extern "C" int backward(const Plan &plan, long start, long stop) {
    for (const Stage *stage = plan.stages + stop; stage-- > plan.stages + start;) {
        if (stage->start == stage->stop) pass_back_sums(plan, *stage);
        int done = 0;
        for (; done + 6 <= stage->slope_count; done += 6) pass_back<6>(plan, *stage, done);
        for (; done + 3 <= stage->slope_count; done += 3) pass_back<3>(plan, *stage, done);
        for (; done < stage->slope_count; done++) pass_back<1>(plan, *stage, done);
    }
    double total = 0;
    for (long k = 0; k < plan.first_input_size; k++) total += plan.adjoints[k] + plan.memory[k];
    return __builtin_isfinite(total) ? DONE : NOT_FINITE;
}

// All of it, for a plan with no calls.
extern "C" int run(const Plan &plan, const double *first_input) {
    __builtin_memcpy(plan.memory, first_input, plan.first_input_size * sizeof(double));
    const int fault = forward(plan, 0, plan.stage_count), status = turn(plan);
    return status ? status : fault ? fault : backward(plan, 0, plan.stage_count);
}
