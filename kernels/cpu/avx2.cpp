// Bytes are widened to 16 bits for vpmaddwd. vpmaddubsw would take them as they are, but it saturates.
#include "ymm.hpp"

struct Isa : Ymm {
    static constexpr int terms_per_word = 2;

    static __m256i pair_add(__m256i a, __m256i b, __m256i sum) { return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b)); }
    static __m256i byte_add(__m256i a, __m256i b, __m256i sum) { return pair_add(a, b, sum); }
};

#include "library.hpp"
