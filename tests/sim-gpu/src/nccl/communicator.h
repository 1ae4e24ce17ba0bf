// A communicator never meets its peers, so one process can play one rank of any world.
#pragma once
#include "common/no_half_types.h"
// Only after the above.
#include <nccl.h>

struct ncclComm {
  int size, rank;
};
