/* The kernels for tensors of any dtype and layout, with a thread block for each chunk. This file is compiled
 * once for each precision. */
#include "cuda/update.cuh"
#include "math/clip.h"

constexpr int BLOCKS = SINGLE ? 3 : 2;

/* Calls use(tensor, place, fetch(tensor, place)) over the chunk. If `plain`, the usual dtypes get fast loops
 * of their own, with DEPTH packets of float32 in flight, or as many bytes of bfloat16. */
template <int DEPTH, typename Fetch, typename Use>
FS_DEVICE void each_packet(const walk &w, const fs_device_tensor &tensor, bool plain, Fetch fetch, Use use) {
    const bool fast = SINGLE && plain && w.is_whole();
    const fs_device_tensor wide = typed(FUSESTEP_FLOAT32, tensor), narrow = typed(FUSESTEP_BFLOAT16, tensor);
    if (fast && tensor.dtype == wide.dtype)
        w.whole_chunk<DEPTH>([&](place at) { return fetch(wide, at); },
                             [&](place at, auto &fetched) { use(wide, at, fetched); });
    else if (fast && tensor.dtype == narrow.dtype)
        w.whole_chunk<2 * DEPTH>([&](place at) { return fetch(narrow, at); },
                                 [&](place at, auto &fetched) { use(narrow, at, fetched); });
    else
        w.any_chunk([&](place at) {
            auto fetched = fetch(tensor, at);
            use(tensor, at, fetched);
        });
}

template <int DEPTH, typename Use>
FS_DEVICE void each_packet(const walk &w, const fs_device_tensor &tensor, bool plain, Use use) {
    each_packet<DEPTH>(
        w, tensor, plain, [](const fs_device_tensor &t, place at) { return fetch(t, at); }, use);
}

/* ---- Measuring ---- */

struct squares {
    double sum;
    real largest; /* meaningless if the sum is NaN */
};

FS_DEVICE void add_square(squares &s, real stored, real measured) {
    s.largest = fmax(s.largest, fabs(stored));
    /* A float32's square is exact in float64, so fusing changes no bit. It halves the float64 instructions,
     * which bound this kernel on consumer GPUs. */
    const double x = measured;
    s.sum = SINGLE ? fma(x, x, s.sum) : s.sum + x * x;
}

FS_DEVICE void finish_chunk(const fs_work &work, const walk &w, squares s) {
    const double sum = block_sum(s.sum);
    const double largest = block_max(s.sum != s.sum ? (real)INFINITY : s.largest);
    if (threadIdx.x == 0) work.partials[work.first_chunk[w.index] + w.chunk] = fs_measure{sum, largest};
}

FS_DEVICE void measure_packet(const fs_device_tensor &tensor, packet p, squares &s, const fs_scaling &scaling,
                              bool clamps) {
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
        each_packet<4>(w, tensor, tensor.packed && !work.clamps,
                       [&](const fs_device_tensor &t, place at, packet &p) {
                           /* Only the plain loops are `packed`, and so know that there is no clamp. */
                           measure_packet(t, p, s, scaling, !at.packed && work.clamps);
                       });
    finish_chunk(work, w, s);
}

/* ---- Accumulating ---- */

struct summands {
    packet terms, sums;
};

FS_DEVICE void accumulate_packet(const fs_device_tensor &sum, const fs_device_tensor &term, place at,
                                 summands &fetched, squares &s, real scale, bool overwrites) {
    packet &terms = fetched.terms, &sums = fetched.sums;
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
        each_packet<2>(
            w, term, w.row->packed,
            [&](const fs_device_tensor &t, place at) {
                return summands{fetch(t, at), overwrites ? packet{} : fetch(sum, at)};
            },
            [&](const fs_device_tensor &t, place at, summands &fetched) {
                accumulate_packet(sum, t, at, fetched, s, scale, overwrites);
            });
    } else if (!work.terms && overwrites) {
        w.any_chunk([&](place at) { deposit(sum, at, packet{}); });
    } else if (!work.terms) {
        w.any_chunk([&](place at) { measure_packet(sum, fetch(sum, at), s, fs_scaling{}, false); });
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
    each_packet<4>(w, tensor, tensor.packed, [&](const fs_device_tensor &t, place at, packet &p) {
        FS_EACH_ITEM(k) set_item(p, t, k, fs_clip(item(p, t, k), &scaling, true));
        deposit(t, at, p);
    });
}

FS_KERNEL_OF(BLOCKS) cast(const fs_work work) {
    walk w(work);
    const fs_device_tensor *t = w.row->tensors;
    const fs_device_tensor source = t[FS_SOURCE], source_master = t[FS_SOURCE_MASTER];
    const fs_device_tensor target = t[FS_TARGET], target_master = t[FS_TARGET_MASTER];
    w.any_chunk([&](place at) {
        moments stored = fetch_moments(source, at);
        weights from = {stored.codes, fetch(source_master, at)};
        const values x = has_codes(source) ? decode(stored, source) : values_of(from, source, source_master);
        const noise nearest = {{FS_NO_NOISE, FS_NO_NOISE, FS_NO_NOISE, FS_NO_NOISE}};
        if (has_codes(target)) return deposit_codes(target, at, x, nearest);
        const weights to = weights_of(x, target, target_master, nearest);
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
    w.any_chunk([&](place at) {
        /* Read afresh from the table, since holding them all would take too many registers. */
        const update_tensors t = tensors_for_update(
            *w.row, SINGLE ? all[FS_PARAM].dtype : FUSESTEP_FLOAT64,
            SINGLE ? all[FS_MASTER].dtype : FUSESTEP_ABSENT, all[FS_GRAD].dtype,
            SINGLE ? all[FS_M].dtype : FUSESTEP_FLOAT64, all[FS_V_MAX].dtype != FUSESTEP_ABSENT);
        packet param = updates ? update_packet(t, at, fetch_operands(t, at), args, counter, true)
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
