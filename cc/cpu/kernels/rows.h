// This header decodes rows, plain or in the packed layout, to float32. Dequantize and attention use it, and quantize
// uses it to widen its input.

// Unpacks a little-endian stream of codes, and puts each code in the top bits of its own byte.
JBS_INLINE void UnpackCodes(const uint8_t* __restrict codes, int bits, int64_t length, uint8_t* __restrict to) {
  if (bits == 8) {
    std::memcpy(to, codes, length);
  } else if (bits == 4) {
    for (int64_t i = 0; i < (length + 1) / 2; ++i) {
      to[2 * i] = codes[i] << 4;
      to[2 * i + 1] = codes[i];
    }
  } else {
    for (int64_t i = 0; i < length; i += 4, codes += 3) {
      const uint32_t four = codes[0] | codes[1] << 8 | codes[2] << 16;
      JBS_UNROLL
      for (int j = 0; j < 4; ++j) to[i + j] = four >> 6 * j << 2;
    }
  }
}

JBS_INLINE float BlockScale(const Rows& rows, int64_t block) {
  if (rows.scale_type == ScaleType::kFloat32) return static_cast<const float*>(rows.scales)[block];
  const uint8_t byte = static_cast<const uint8_t*>(rows.scales)[block];
  return rows.scale_type == ScaleType::kE8m0 ? widen(float8_e8m0fnu{byte}) : widen(float8_e4m3fn{byte});
}

template <class T>
JBS_INLINE void WidenRow(const uint8_t* row, int64_t length, float* to) {
  for (int64_t i = 0; i < length; ++i) to[i] = widen(reinterpret_cast<const T*>(row)[i]);
}

// Clamps to `limit` the values that are at most twice `limit` in magnitude, and leaves larger ones alone. `halves` is
// half of `values`, computed so that it is finite even where a value has overflowed.
JBS_INLINE Floats Saturated(Floats values, Floats halves, float limit) {
  const Floats sizes = Floats(Words(values) & ~kSignBit), limits = Floats((Words(values) & kSignBit) | to_bits(limit));
  const Floats clamped = sizes > limit ? limits : values;
  return Floats(Words(halves) & ~kSignBit) <= limit ? clamped : values;
}

void DecodeRow(const Rows& rows, RowSlice slice, float* to, uint8_t* scratch) {
  const uint8_t* data = rows.data + slice.row * rows.row_bytes;
  const Encoding e = rows.element;
  // Plain rows are only widened.
  if (e.bits == 0) {
    data += slice.start * BytesOf(rows.dtype);
    if (rows.dtype == Dtype::kBfloat16) WidenRow<bfloat16>(data, slice.length, to);
    if (rows.dtype == Dtype::kFloat16) WidenRow<float16>(data, slice.length, to);
    if (rows.dtype == Dtype::kFloat32) WidenRow<float32>(data, slice.length, to);
    return;
  }

  // Quantized rows are unpacked to bytes, and then decoded and scaled a block at a time.
  UnpackCodes(data + slice.start * e.bits / 8, e.bits, slice.length, scratch);
  const Minifloat decode(e);
  const float tensor_scale = rows.tensor_scales == nullptr ? 1 : rows.tensor_scales[slice.row];
  for (int64_t i = 0, block = slice.start / rows.block; i < slice.length; ++block) {
    const float scale = BlockScale(rows, slice.scale_row * rows.blocks + block);
    const bool may_saturate = e.may_exceed(rows.limit, scale * tensor_scale);
    for (const int64_t end = std::min((block + 1) * rows.block - slice.start, slice.length); i < end; i += kLanes) {
      const Words top = LoadWidenedBytes(scratch + i) << 24;
      Floats values = e.is_integer ? ByteAtTop(top, 3) * (1 / Mxint8Decoder::kGain) : decode(top);
      // FP8 codes past the largest finite one are NaN, except E5M2's next power of two, which is infinity.
      if (e.is_fp8()) {
        const Floats size = decode.Magnitude(top);
        values = size > e.largest()
                     ? values * (size == 0x1p16f ? from_bits(kInfinityBits) : from_bits(kNanBits) + Floats{})
                     : values;
      }
      const Floats scaled = values * scale * tensor_scale;
      Store(to + i, may_saturate ? Saturated(scaled, values * 0.5f * scale * tensor_scale, rows.limit) : scaled);
    }
  }
}
