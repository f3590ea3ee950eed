// These types carry P, the probabilities of 16 query rows and a tile of keys, from the first matmul to the second.
//
// The first matmul gives a lane four keys from each MFMA, and the second wants two 16-byte vectors of neighbouring
// keys.
#pragma once

#include "gfx950/attention/mainloop.cuh"

namespace jbs::gfx950 {

// Returns the key that MFMA number `mma` takes as its `row`. In this order, the first matmul leaves in each lane the
// very keys that the lane must supply to the second.
template <int kElementBytes>
inline int key_of_row(int mma, int row) {
  constexpr int kVectorKeys = 16 / kElementBytes, kVectorMmas = kVectorKeys / 4;
  return (mma / kVectorMmas * Mma::kGroups + row / 4) * kVectorKeys + mma % kVectorMmas * 4 + row % 4;
}

// `RegisterProbabilities` is for a wave that has its query rows to itself, so that P stays in registers.
template <int kElementBytes>
class RegisterProbabilities {
 public:
  static constexpr int kTileWaves = 1;
  struct Lds {};

  RegisterProbabilities(Lds&, int) {}

  // Returns the query row's largest logit, given the largest that this lane has.
  __forceinline__ float tile_max(float own) const { return max_of_lanes<kLanes, 16>(own); }
  __forceinline__ void put(int mma, auto terms) { terms_[mma] = __builtin_bit_cast(Terms, terms); }
  __forceinline__ Codes operand() const { return __builtin_bit_cast(Codes, terms_); }

 private:
  using Terms = Vector<u32, kElementBytes>;
  Terms terms_[8 / kElementBytes];
};

// `LdsProbabilities` is for `kTileWaves` waves that share their query rows. Each wave has some of the keys in the first
// matmul, but needs them all in the second, where it has some of the channels. So P goes through LDS.
//
// `tile_max` and `operand` each have a barrier, so the whole workgroup must call them.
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
