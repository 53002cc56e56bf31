// Bytes are widened to 16 bits for vpmaddwd. vpmaddubsw would take them as they are, but it saturates.
#include "zmm.hpp"

struct Isa : Zmm {
    static constexpr int terms_per_word = 2;

    static __m512i pair_add(__m512i a, __m512i b, __m512i sum) { return _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)); }
    static __m512i byte_add(__m512i a, __m512i b, __m512i sum) { return pair_add(a, b, sum); }
};

#include "library.hpp"
