// The client's activity buffers, from request to completion.
//
// A record takes its place in the launching thread's buffer at once, and holds that buffer back
// until CUPTI has seen the work finish.
#pragma once
#include <cupti.h>

#include <mutex>

namespace simgpu::buffers {

// The current buffer of one thread, or of all threads when they share one.
struct Lane;

// Exclusive access to the calling thread's lane.
class Writer {
 public:
  Writer();
  // Ends the current buffer if it has less room than this. Returns whether the next record
  // starts a new buffer.
  bool make_room(size_t bytes);
  // `finishes_at` is a device time, or 0 for a record that is already complete.
  void append(const void *record, uint64_t finishes_at = 0);

 private:
  Lane &lane_;
  const std::lock_guard<std::mutex> lock_;
};

// Counts a record that could not be kept.
void drop();

// Tells CUPTI that work which ended by this device time is known to have finished.
void synchronized(uint64_t device_time);

// Aborts if the calling thread is inside a buffer callback.
void forbid_in_callback(const char *function);

// Forgets the callbacks, the attributes and all undelivered buffers.
void reset();

}  // namespace simgpu::buffers
