/* The exported model's platform: any C99 compiler. */
#ifndef PLATFORM_C99_H
#define PLATFORM_C99_H

#include "scalar.h"

#define advise_large(memory, bytes) (void)0

#include "hosted.h"

#endif
