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

/* Returns the parameter as it is now stored. */
FS_DEVICE packet update_packet(const update_tensors &t, place at, const fs_device_update &args,
                               uint32_t counter, bool clamps) {
    const fs_coefficients *c = &args.coefficients;
    const bool amsgrad = t.v_max.dtype != FUSESTEP_ABSENT;
    weights w = {fetch(t.param, at), fetch(t.master, at)};
    packet grad = fetch(t.grad, at);
    moments old_m = fetch_moments(t.m, at), old_v = fetch_moments(t.v, at),
            old_max = fetch_moments(t.v_max, at);
    values m, v;
    noise words;
    FS_EACH_ITEM(k) {
        const real g = fs_clip(item(grad, t.grad, k), &args.scaling, clamps);
        m.of[k] = flushed_for(t.m, fs_raw_first_moment(moment_of(old_m, t.m, k), g, c));
        v.of[k] = flushed_for(t.v, fs_raw_second_moment(moment_of(old_v, t.v, k), g, c));
        words.of[k] = fs_noise(counter + (uint32_t)at.first + k);
    }
    values kept_m = m, kept_v = v;
    if (has_codes(t.v)) drop_outliers(kept_m, kept_v);
    deposit_moments(t.m, at, kept_m, words);
    deposit_moments(t.v, at, kept_v, words);
    if (amsgrad) {
        FS_EACH_ITEM(k)
        v.of[k] = flushed_for(t.v_max, fs_raw_running_max(moment_of(old_max, t.v_max, k), v.of[k]));
        kept_m = m, kept_v = v;
        if (has_codes(t.v_max)) drop_outliers(kept_m, kept_v);
        deposit_moments(t.v_max, at, kept_v, words);
    }
    if (!c->moves_weights) return w.visible;
    FS_EACH_ITEM(k) {
        const real p = fs_new_weight(weight_of(w, t.param, t.master, k), m.of[k], v.of[k], c);
        if (t.param.dtype == FUSESTEP_BFLOAT16 && t.master.dtype == FUSESTEP_ABSENT)
            set_random_bfloat16(w.visible, t.param, k, p, words.of[k]);
        else
            set_weight(w, t.param, t.master, k, p, words.of[k]);
    }
    deposit(t.param, at, w.visible);
    deposit(t.master, at, w.master);
    return w.visible;
}
