// P, the probabilities of 16 queries and a tile of keys, on its way from the first product to the second.
//
// The first gives a lane four keys from each MFMA, and the second wants two vectors of neighbouring keys.
#pragma once

#include "gfx950/attention/mainloop.cuh"

namespace jbs::gfx950 {

// The key that MFMA number `mma` takes as its `row`. In this order, a lane's sums are the very keys that it will want.
template <int kElementBytes>
inline int key_of_row(int mma, int row) {
  constexpr int kVectorKeys = 16 / kElementBytes, kVectorMmas = kVectorKeys / 4;
  return (mma / kVectorMmas * Mma::kGroups + row / 4) * kVectorKeys + mma % kVectorMmas * 4 + row % 4;
}

// For a wave that has its queries to itself.
template <int kElementBytes>
class RegisterProbabilities {
 public:
  static constexpr int kTileWaves = 1;
  struct Lds {};

  RegisterProbabilities(Lds&, int) {}

  // Each lane gives the largest logit that it has, and gets its query's.
  __forceinline__ float tile_max(float own) const { return max_of_lanes<kLanes, 16>(own); }
  __forceinline__ void put(int mma, auto terms) { terms_[mma] = __builtin_bit_cast(Terms, terms); }
  __forceinline__ Codes operand() const { return __builtin_bit_cast(Codes, terms_); }

 private:
  using Terms = Vector<u32, kElementBytes>;
  Terms terms_[8 / kElementBytes];
};

// For `kTileWaves` waves that share their queries. Each has a part of the keys in the first product, and needs them all
// in the second, where it has a part of the channels. The whole block must call `tile_max` and `operand`.
template <int kElementBytes, int kTileWaves_>
class LdsProbabilities {
 public:
  static constexpr int kTileWaves = kTileWaves_;
  struct Lds {
    LdsTile<16, kTileBytes> terms;
    float maxima[kTileWaves][16];
  };

  LdsProbabilities(Lds& lds, int tile_wave) : lds_(lds), tile_wave_(tile_wave) {}

  __forceinline__ float tile_max(float own) const {
    float largest = max_of_lanes<kLanes, 16>(own);
    if (Mma::group() == 0) lds_.maxima[tile_wave_][Mma::row()] = largest;
    barrier();
    static_for<kTileWaves>([&](int tile_wave) { largest = max_or_nan(largest, lds_.maxima[tile_wave][Mma::row()]); });
    return largest;
  }
  __forceinline__ void put(int mma, auto terms) {
    lds_.terms.write(Mma::row(), kElementBytes * key_of_row<kElementBytes>(mma, Mma::a_row(0)), terms);
  }
  __forceinline__ Codes operand() const {
    barrier();
    return lds_.terms.read_codes(Mma::row(), Mma::group(), Mma::kGroups);
  }

 private:
  Lds& lds_;
  int tile_wave_;
};

}  // namespace jbs::gfx950
