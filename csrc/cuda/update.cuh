/* The kernel that clips, updates, casts and zeroes. */
#pragma once

#include "cuda/packet.cuh"

#include "math/adamw.h"

struct update_tensors {
    fs_device_tensor param, master, grad, m, v, v_max;
};

FS_DEVICE update_tensors tensors_for_update(const fs_device_row &row, int32_t param, int32_t master,
                                            int32_t grad, bool amsgrad) {
    const fs_device_tensor *t = row.tensors;
    return {typed(param, t[FS_PARAM]),     typed(master, t[FS_MASTER]),
            typed(grad, t[FS_GRAD]),       typed(FS_REAL_DTYPE, t[FS_M]),
            typed(FS_REAL_DTYPE, t[FS_V]), typed(amsgrad ? FS_REAL_DTYPE : FUSESTEP_ABSENT, t[FS_V_MAX])};
}

/* Returns the parameter as it is now stored. */
FS_DEVICE packet update_packet(const update_tensors &t, place at, const fs_update_args &args, bool clamps) {
    const fs_coefficients *c = &args.coefficients;
    packet param = fetch(t.param, at), master = fetch(t.master, at), grad = fetch(t.grad, at);
    packet first = fetch(t.m, at), second = fetch(t.v, at), maximum = fetch(t.v_max, at);
    FS_EACH_ITEM(k) {
        const real g = fs_clip(item(grad, t.grad, k), &args.scaling, clamps);
        const real m = fs_first_moment(item(first, t.m, k), g, c);
        real v = fs_second_moment(item(second, t.v, k), g, c);
        set_item(first, t.m, k, m);
        set_item(second, t.v, k, v);
        if (t.v_max.dtype != FUSESTEP_ABSENT) {
            v = fs_running_max(item(maximum, t.v_max, k), v);
            set_item(maximum, t.v_max, k, v);
        }
        if (!c->moves_weights) continue;
        const fs_array weights = items_of(param, t.param), masters = items_of(master, t.master);
        store_weight(weights, masters, k,
                     pack{{fs_new_weight(load_weight(weights, masters, k).part[0], m, v, c)}});
    }
    deposit(t.m, at, first);
    deposit(t.v, at, second);
    deposit(t.v_max, at, maximum);
    if (c->moves_weights) {
        deposit(t.param, at, param);
        deposit(t.master, at, master);
    }
    return param;
}

/* Takes the whole packets of a packed row, if it has one of the common sets of dtypes. */
FS_DEVICE void update_common(walk &w, const fs_update_args &args) {
    auto run = [&](int32_t param, int32_t master, int32_t grad) {
        const update_tensors t = tensors_for_update(*w.row, param, master, grad, false);
        w.whole_packets<1>([&](place at) { update_packet(t, at, args, false); });
    };
    const int32_t param = w.row->tensors[FS_PARAM].dtype, grad = w.row->tensors[FS_GRAD].dtype;
    if (param == FUSESTEP_FLOAT32 && grad == FUSESTEP_FLOAT32)
        run(FUSESTEP_FLOAT32, FUSESTEP_ABSENT, FUSESTEP_FLOAT32);
    else if (param == FUSESTEP_BFLOAT16 && grad == FUSESTEP_BFLOAT16)
        run(FUSESTEP_BFLOAT16, FUSESTEP_INT16, FUSESTEP_BFLOAT16);
    else if (param == FUSESTEP_BFLOAT16 && grad == FUSESTEP_FLOAT32)
        run(FUSESTEP_BFLOAT16, FUSESTEP_INT16, FUSESTEP_FLOAT32);
}

KERNEL update(const fs_work work) {
    walk w(work);
    const fs_device_row &row = *w.row;
    if (row.single != SINGLE) return;
    const fs_device_tensor &cast_out = row.tensors[FS_CAST_OUT];
    const bool updates = work.decisions[w.index].updates, zeroes = work.flags & FUSESTEP_ZERO_GRADS;
    const bool casts = cast_out.dtype != FUSESTEP_ABSENT,
               amsgrad = row.tensors[FS_V_MAX].dtype != FUSESTEP_ABSENT;
    if (!updates && !casts && !zeroes) return;
    const fs_update_args args = work.decisions[w.index].update;
    if (SINGLE && row.packed && !casts && !zeroes && !amsgrad && !isfinite(args.scaling.limit))
        update_common(w, args);

    w.the_rest([&](place at) {
        /* Read afresh from the table, where holding them all would take too many registers. */
        const update_tensors t = tensors_for_update(
            row, SINGLE ? row.tensors[FS_PARAM].dtype : FUSESTEP_FLOAT64,
            SINGLE ? row.tensors[FS_MASTER].dtype : FUSESTEP_ABSENT, row.tensors[FS_GRAD].dtype, amsgrad);
        packet param = updates ? update_packet(t, at, args, true) : casts ? fetch(t.param, at) : packet{};
        if (casts) {
            packet copy = {};
            FS_EACH_ITEM(k) set_item(copy, cast_out, k, item(param, t.param, k));
            deposit(cast_out, at, copy);
        }
        if (zeroes) deposit(t.grad, at, packet{});
    });
}
