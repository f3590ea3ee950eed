// This file declares the functions by which the simulator's parts call each other. They throw std::runtime_error where
// a kernel breaks a rule.
#pragma once

#include "simulator.h"

namespace simulator {

void multiply(const Mfma* const (&lanes)[kWave]);
void run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, void** parameters);

}  // namespace simulator
