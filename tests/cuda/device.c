#include "device.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

void *emulated_symbol(const char *name) {
    static void *library;
    if (!library) library = dlopen(EMULATED_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    void *symbol = library ? dlsym(library, name) : NULL;
    CHECK_THAT(symbol, "%s", dlerror());
    return symbol;
}

fusestep_device device_for(const table *t) {
    size_t bytes =
        EMULATED(fusestep_device_workspace_bytes)(t->tensors[0], t->count, sizeof(fusestep_tensor));
    CHECK(bytes > 0);
    return (fusestep_device){sizeof(fusestep_device), .workspace = memset(allocate(1, bytes), 0xFF, bytes),
                             .workspace_bytes = bytes};
}

fusestep_status queue(table *t, const fusestep_device *device, uint32_t phases) {
    fusestep_context context = *prepared_context(t);
    context.device = device;
    switch (t->recipe.call) {
    case NORM: return EMULATED(fusestep_norm)(&t->args.norm, &context);
    case ACCUMULATE: return EMULATED(fusestep_accumulate)(&t->args.accumulate, &context);
    case CLIP: return EMULATED(fusestep_clip)(&t->args.clip, &context);
    case CAST: return EMULATED(fusestep_cast)(&t->args.cast, &context);
    default: return EMULATED(fusestep_adamw)(&t->args.adamw, phases, &context);
    }
}

fusestep_status run_on_device(table *t, uint32_t device_flags) {
    fusestep_device device = device_for(t);
    device.flags = device_flags;
    fusestep_status status = queue(t, &device, FUSESTEP_STEP);
    EMULATED(emulator_wait)(NULL);
    free(device.workspace);
    return status;
}
