/* The kernels for tensors of any dtype and layout, a block for each chunk. Compiled once for each precision.
 */
#include "cuda/update.cuh"
#include "math/clip.h"

constexpr int BLOCKS = SINGLE ? 4 : 2;

/* Calls body(tensor, place) over the chunk. If `plain`, the usual dtypes get loops of their own, which keep
 * packets in registers. */
template <int UNROLL, typename Body>
FS_DEVICE void each_packet(walk &w, const fs_device_tensor &tensor, bool plain, Body body) {
    if (SINGLE && plain && tensor.dtype == FUSESTEP_FLOAT32)
        w.whole_packets<UNROLL>([&](place at) { body(typed(FUSESTEP_FLOAT32, tensor), at); });
    if (SINGLE && plain && tensor.dtype == FUSESTEP_BFLOAT16)
        w.whole_packets<UNROLL>([&](place at) { body(typed(FUSESTEP_BFLOAT16, tensor), at); });
    w.the_rest([&](place at) { body(tensor, at); });
}

/* ---- Measuring ---- */

struct squares {
    double sum;
    real largest; /* meaningless if the sum is NaN */
};

FS_DEVICE void add_square(squares &s, real stored, real measured) {
    s.largest = vmax(s.largest, vabs(stored));
    s.sum += (double)measured * (double)measured;
}

FS_DEVICE void finish_chunk(const fs_work &work, const walk &w, squares s) {
    const double sum = block_sum(s.sum);
    const double largest = block_max(s.sum != s.sum ? (real)INFINITY : s.largest);
    if (threadIdx.x == 0) work.partials[work.first_chunk[w.index] + w.chunk] = fs_measure{sum, largest};
}

FS_DEVICE void measure_packet(const fs_device_tensor &tensor, place at, squares &s, const fs_scaling &scaling,
                              bool clamps) {
    packet p = fetch(tensor, at);
    FS_EACH_ITEM(k) {
        const real x = item(p, tensor, k);
        add_square(s, x, clamps ? fs_unscale(x, &scaling, true) : x);
    }
}

FS_KERNEL_OF(BLOCKS) measure(const fs_work work) {
    walk w(work);
    const fs_device_tensor tensor = w.row->tensors[work.measured_column];
    const fs_scaling scaling = fs_make_scaling(SINGLE, fs_value_of(work.multiplier), work.limit, 0, 1);
    squares s = {};
    if (tensor.dtype != FUSESTEP_ABSENT && !(work.terms && work.terms[w.index] == 0))
        each_packet<4>(w, tensor, tensor.packed && !work.clamps, [&](const fs_device_tensor &t, place at) {
            /* Only the plain loops are `packed`, and so know that there is no clamp. */
            measure_packet(t, at, s, scaling, !at.packed && work.clamps);
        });
    finish_chunk(work, w, s);
}

/* ---- Accumulating ---- */

FS_DEVICE void accumulate_packet(const fs_device_tensor &sum, const fs_device_tensor &term, place at,
                                 squares &s, real scale, bool overwrites) {
    packet terms = fetch(term, at), sums = overwrites ? packet{} : fetch(sum, at);
    FS_EACH_ITEM(k) {
        real x = item(terms, term, k) * scale;
        if (!overwrites) x += item(sums, sum, k);
        set_item(sums, sum, k, x);
        /* A scale in device memory is not checked, and an infinite one makes NaN of the padding. */
        if (k < at.count) add_square(s, x, x);
    }
    deposit(sum, at, sums);
}

FS_KERNEL_OF(BLOCKS) accumulate(const fs_work work) {
    walk w(work);
    const fs_device_tensor sum = typed(FS_REAL_DTYPE, w.row->tensors[FS_SUM]), term = w.row->tensors[FS_TERM];
    const bool overwrites = work.terms ? work.terms[w.index] == 0 : work.flags & FUSESTEP_OVERWRITE;
    const real scale = (real)fs_value_of(work.multiplier);
    squares s = {};
    if (term.dtype != FUSESTEP_ABSENT) {
        each_packet<1>(w, term, w.row->packed, [&](const fs_device_tensor &t, place at) {
            accumulate_packet(sum, t, at, s, scale, overwrites);
        });
    } else if (!work.terms && overwrites) {
        w.the_rest([&](place at) { deposit(sum, at, packet{}); });
    } else if (!work.terms) {
        w.the_rest([&](place at) { measure_packet(sum, at, s, fs_scaling{}, false); });
    }
    finish_chunk(work, w, s);
}

/* ---- Clipping and casting ---- */

/* Without a flag this is fusestep_scale. */
FS_DEVICE fs_scaling clip_scaling(const fs_work &work, int64_t row) {
    if (!work.flags) return fs_make_scaling(SINGLE, 1, INFINITY, 0, fs_value_of(work.multiplier));
    const double global_norm = work.flags == FUSESTEP_CLIP_GLOBAL_NORM ? *work.norm : 0;
    return fs_clip_scaling(work.flags, work.limit, SINGLE, global_norm, &work.sum_squares[row],
                           &work.largest[row]);
}

FS_KERNEL_OF(BLOCKS) clip(const fs_work work) {
    walk w(work);
    const fs_device_tensor tensor = w.row->tensors[0];
    const fs_scaling scaling = clip_scaling(work, w.index);
    if (scaling.factor == 1 && scaling.multiplier == 1 && !isfinite(scaling.limit)) return;
    each_packet<4>(w, tensor, tensor.packed, [&](const fs_device_tensor &t, place at) {
        packet p = fetch(t, at);
        FS_EACH_ITEM(k) set_item(p, t, k, fs_clip(item(p, t, k), &scaling, true));
        deposit(t, at, p);
    });
}

FS_KERNEL_OF(BLOCKS) cast(const fs_work work) {
    walk w(work);
    const fs_device_tensor *t = w.row->tensors;
    const fs_device_tensor source = t[FS_SOURCE], source_master = t[FS_SOURCE_MASTER];
    const fs_device_tensor target = t[FS_TARGET], target_master = t[FS_TARGET_MASTER];
    w.the_rest([&](place at) {
        moments stored = fetch_moments(source, at);
        weights from = {stored.codes, fetch(source_master, at)}, to = {};
        values x;
        FS_EACH_ITEM(k)
        x.of[k] = has_codes(source) ? decode(stored, source, k) : weight_of(from, source, source_master, k);
        if (has_codes(target))
            return deposit_codes(target, at, x, noise{{FS_NO_NOISE, FS_NO_NOISE, FS_NO_NOISE, FS_NO_NOISE}});
        FS_EACH_ITEM(k) set_weight(to, target, target_master, k, x.of[k], FS_NO_NOISE);
        deposit(target, at, to.visible);
        deposit(target_master, at, to.master);
    });
}

/* ---- Updating, where no common kernel does ---- */

FS_KERNEL_OF(2) update(const fs_work work) {
    walk w(work);
    const fs_device_tensor *all = w.row->tensors, &cast_out = all[FS_CAST_OUT];
    const fs_device_decision &decision = work.decisions[w.index];
    const bool updates = decision.updates, casts = cast_out.dtype != FUSESTEP_ABSENT,
               zeroes = work.flags & FUSESTEP_ZERO_GRADS;
    if (!updates && !casts && !zeroes) return;
    const fs_device_update args = decision.update;
    const uint32_t counter = first_counter(*w.row, decision);
    w.the_rest([&](place at) {
        /* Read afresh from the table, since holding them all would take too many registers. */
        const update_tensors t = tensors_for_update(
            *w.row, SINGLE ? all[FS_PARAM].dtype : FUSESTEP_FLOAT64,
            SINGLE ? all[FS_MASTER].dtype : FUSESTEP_ABSENT, all[FS_GRAD].dtype,
            SINGLE ? all[FS_M].dtype : FUSESTEP_FLOAT64, all[FS_V_MAX].dtype != FUSESTEP_ABSENT);
        packet param = updates ? update_packet(t, at, args, counter, true)
                       : casts ? fetch(t.param, at)
                               : packet{};
        if (casts) {
            packet copy = {};
            FS_EACH_ITEM(k) set_item(copy, cast_out, k, item(param, t.param, k));
            deposit(cast_out, at, copy);
        }
        if (zeroes) deposit(t.grad, at, packet{});
    });
}

const void *FS_NAME(chunk_kernel)(fs_kernel_id id) {
    switch (id) {
    case FS_MEASURE_KERNEL: return (const void *)measure;
    case FS_ACCUMULATE_KERNEL: return (const void *)accumulate;
    case FS_CLIP_KERNEL: return (const void *)clip;
    case FS_CAST_KERNEL: return (const void *)cast;
    default: return (const void *)update;
    }
}
