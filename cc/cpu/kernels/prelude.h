// All that the other headers in this folder need. They have no guards and include nothing: each file in levels/ takes
// them into a namespace of its own, after vectors.h and its few instructions.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "cc/cpu/attention.h"
#include "cc/cpu/isa.h"
#include "cc/cpu/microkernel.h"
