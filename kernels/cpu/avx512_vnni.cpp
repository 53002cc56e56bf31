// vpdpbusd multiplies four unsigned bytes by four signed ones, and adds them to a 32-bit sum. vpdpwssd does that
// for pairs of 16 bits.
#include "zmm.hpp"

struct Isa : Zmm {
    static constexpr int terms_per_word = 4;

    static __m512i pair_add(__m512i a, __m512i b, __m512i sum) { return _mm512_dpwssd_epi32(sum, a, b); }
    static __m512i byte_add(__m512i a, __m512i b, __m512i sum) { return _mm512_dpbusd_epi32(sum, a, b); }
};

#include "library.hpp"
