// This file is the interface of a simulated CDNA4 compute unit, which follows AMD's manual "CDNA4 Instruction Set
// Architecture". The simulator shares no code with the kernels.
#pragma once

namespace simulator {

constexpr int kWave = 64;

struct Index {
  unsigned x;
};
extern Index thread_index, block_index;

// A `Format` is an MFMA operand's element type. The first five have the values of the CBSZ and BLGP fields.
enum Format { kFp8, kBf8, kFp6, kBf6, kFp4, kBf16, kF16, kI8 };

// An `Mfma` is one lane's view of an MFMA of `size` by `size` by `mma_k`.
struct Mfma {
  int size, mma_k;
  struct Operand {
    Format format;
    const void* registers;
    unsigned scales;
    int op_sel;
  } a, b;
  bool is_scaled;
  void* acc;
};

// Returns the value of element number `item` of a register.
float widened(Format format, unsigned word, int item);

// A lane waits in each of these instructions until the rest of its wave has come as far as it can.
void mfma(const Mfma&);
unsigned ds_bpermute(unsigned address, unsigned data);
void global_load_lds(const void* global, void* lds, int bytes);
void s_waitcnt(int immediate);
void s_barrier();
void reconverge();

// A `Kernel` is the descriptor that the simulated runtime finds under a kernel's name.
struct Kernel {
  void (*run)(void** parameters);
  char *lds, *lds_end;
  int max_threads;
};

}  // namespace simulator
