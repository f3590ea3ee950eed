// This header includes everything that the other headers in this folder need from outside it. They have no include
// guards and include nothing from outside, because each file in isa/ includes them inside its own namespace and target
// pragma, after vectors.h and its own few instructions.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "cc/cpu/attention.h"
#include "cc/cpu/isa.h"
#include "cc/cpu/microkernel.h"
