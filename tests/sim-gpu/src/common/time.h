// The device timeline runs on CLOCK_MONOTONIC, in nanoseconds.
#pragma once
#include <cstdint>
#include <ctime>

namespace simgpu {

constexpr uint64_t kNsPerSecond = 1'000'000'000;

inline uint64_t read_clock(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * kNsPerSecond + time.tv_nsec;
}

inline uint64_t now() { return read_clock(CLOCK_MONOTONIC); }

inline void spin_until(uint64_t deadline) {
  while (now() < deadline) {
  }
}

// Sleeps through most of a long wait and spins through the rest, which a timer would overshoot.
inline void wait_until(uint64_t deadline) {
  constexpr uint64_t kSpinNs = 200'000;
  while (now() + kSpinNs < deadline) {
    const uint64_t wake = deadline - kSpinNs;
    const timespec time{time_t(wake / kNsPerSecond), long(wake % kNsPerSecond)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, nullptr);
  }
  spin_until(deadline);
}

}  // namespace simgpu
