/* The update of one packet, which the common and the general kernels share. */
#pragma once

#include "cuda/state.cuh"
#include "math/adamw.h"
#include "math/noise.h"
#include "math/noise_key.h"

struct update_tensors {
    fs_device_tensor param, master, grad, m, v, v_max;
};

FS_DEVICE update_tensors tensors_for_update(const fs_device_row &row, int32_t param, int32_t master,
                                            int32_t grad, int32_t m, bool amsgrad) {
    const fs_device_tensor *t = row.tensors;
    const int32_t v = fs_second_moment_dtype(m);
    return {typed(param, t[FS_PARAM]), typed(master, t[FS_MASTER]),
            typed(grad, t[FS_GRAD]),   typed(m, t[FS_M]),
            typed(v, t[FS_V]),         typed(amsgrad ? v : FUSESTEP_ABSENT, t[FS_V_MAX])};
}

FS_DEVICE uint32_t first_counter(const fs_device_row &row, const fs_device_decision &decision) {
    return fs_noise_key(row.group.seed, row.position, decision.step) + (uint32_t)row.offset;
}

/* Encoding flushes by itself. */
FS_DEVICE real flushed_for(const fs_device_tensor &tensor, real moment) {
    return has_codes(tensor) ? moment : fs_flush(moment);
}

struct update_operands {
    weights weight;
    packet grad;
    moments m, v, v_max;
};

FS_DEVICE update_operands fetch_operands(const update_tensors &t, place at) {
    return {{fetch(t.param, at), fetch(t.master, at)},
            fetch(t.grad, at),
            fetch_moments(t.m, at),
            fetch_moments(t.v, at),
            fetch_moments(t.v_max, at)};
}

FS_DEVICE weights new_weights(const update_tensors &t, weights w, const values &m, const values &v,
                              const noise &words, const fs_coefficients *c) {
    values p = values_of(w, t.param, t.master);
    FS_EACH_ITEM(k) p.of[k] = fs_new_weight(p.of[k], m.of[k], v.of[k], c);
    if (t.param.dtype != FUSESTEP_BFLOAT16 || t.master.dtype != FUSESTEP_ABSENT)
        return weights_of(p, t.param, t.master, words);
    FS_EACH_ITEM(k) set_random_bfloat16(w.visible, t.param, k, p.of[k], words.of[k]);
    return w;
}

/* Returns the parameter as it is now stored. */
FS_DEVICE packet update_packet(const update_tensors &t, place at, update_operands old,
                               const fs_device_update &args, uint32_t counter, bool clamps) {
    const fs_coefficients *c = &args.coefficients;
    const bool amsgrad = t.v_max.dtype != FUSESTEP_ABSENT;
    values m = values_of(old.m, t.m), v = values_of(old.v, t.v);
    noise words;
    FS_EACH_ITEM(k) {
        const real g = fs_clip(item(old.grad, t.grad, k), &args.scaling, clamps);
        m.of[k] = flushed_for(t.m, fs_raw_first_moment(m.of[k], g, c));
        v.of[k] = flushed_for(t.v, fs_raw_second_moment(v.of[k], g, c));
        words.of[k] = fs_noise(counter + (uint32_t)at.first + k);
    }
    values v_max = v;
    if (amsgrad) {
        v_max = values_of(old.v_max, t.v_max);
        FS_EACH_ITEM(k) v_max.of[k] = flushed_for(t.v_max, fs_raw_running_max(v_max.of[k], v.of[k]));
    }
    /* The weights come first, since they take the moments before any outlier is dropped. Those that do not
     * move are written back as they were: otherwise the compiler delays their loads until it knows that they
     * are needed. */
    const weights w = c->moves_weights ? new_weights(t, old.weight, m, v_max, words, c) : old.weight;
    deposit(t.param, at, w.visible);
    deposit(t.master, at, w.master);
    if (amsgrad) {
        values unstored_m = m;
        if (has_codes(t.v_max)) drop_outliers(unstored_m, v_max);
        deposit_moments(t.v_max, at, v_max, words);
    }
    if (has_codes(t.v)) drop_outliers(m, v);
    deposit_moments(t.m, at, m, words);
    deposit_moments(t.v, at, v, words);
    return w.visible;
}
