/* The symbols that ExecuTorch's Ethos-U backend hands to the NPU's driver. Several models share
   one cache: build this file for the one that needs the most. */
#include <stddef.h>

#include "@{name}_sizes.h"

#if @{NAME}_FAST_SCRATCH_BYTES
/* Define this as an attribute for a section in SRAM. */
#ifndef @{NAME}_FAST_SCRATCH_PLACE
#define @{NAME}_FAST_SCRATCH_PLACE
#endif
static _Alignas(@{NAME}_ALIGNMENT) @{NAME}_FAST_SCRATCH_PLACE unsigned char cache[@{NAME}_FAST_SCRATCH_BYTES];

unsigned char *ethosu_fast_scratch = cache;
size_t ethosu_fast_scratch_size = sizeof cache;
#endif
