/* The platform for NVRTC, with one thread to a trajectory. Compile with --device-as-default-execution-space.

   A tape is a fixed part of a buffer of the host's, and to overflow it is the outcome OUT_OF_MEMORY. The file
   that includes this defines `struct Function` and the three function hooks, as switches over its kernels. */
#ifndef PLATFORM_CUDA_H
#define PLATFORM_CUDA_H

#define NULL 0
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define restrict __restrict__
#define RED_ZONE 0
#define POISON(zone) (void)0

#include "scalar.h"

#include "workspace.h"

static inline bool grow(Tape *, size_t) { return false; }

#endif
