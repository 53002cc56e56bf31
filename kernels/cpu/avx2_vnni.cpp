// vpdpbusd multiplies four unsigned bytes by four signed ones, and adds them to a 32-bit sum. vpdpwssd does that
// for pairs of 16 bits.
#include "ymm.hpp"

struct Isa : Ymm {
    static constexpr int terms_per_word = 4;

    static __m256i pair_add(__m256i a, __m256i b, __m256i sum) { return _mm256_dpwssd_epi32(sum, a, b); }
    static __m256i byte_add(__m256i a, __m256i b, __m256i sum) { return _mm256_dpbusd_epi32(sum, a, b); }
};

#include "library.hpp"
