/* fusestep_get_info. */
#include "runtime/dispatch.h"
#include "runtime/fault.h"
#include "runtime/thread_count.h"

fusestep_status fusestep_get_info(fusestep_info *info, fusestep_fault *fault) {
    if (fault && fault->size < sizeof *fault) return FUSESTEP_BAD_STRUCT;
    if (!info || info->size < sizeof *info) return fs_report(fault, FUSESTEP_BAD_STRUCT, "info", -1);
    info->supported_isas = fs_supported_isas();
    fusestep_status threads_status = fs_describe_threads(info, fault);
    FS_TRY(fs_default_isa(&info->isa, fault));
    return threads_status;
}
