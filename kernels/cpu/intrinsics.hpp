// The x86 intrinsics. Tests define EMULATED, so that SIMDe runs every instruction set on any processor.
#pragma once

#ifdef EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
// In SIMDe 0.7 this alias has the arguments of the masked form.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define KEEP_IN_REGISTER(vector)
#else
#include <immintrin.h>
// Stops the compiler from reordering integer sums, for which it would spill the tile to memory.
#define KEEP_IN_REGISTER(vector) asm volatile("" : "+v"(vector))
#endif
