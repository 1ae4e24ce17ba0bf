//! The join's times, which are nanoseconds since the Unix epoch.

pub const SECOND: i64 = 1_000_000_000;
/// The year 2116. Later times are garbage, and sums of earlier ones cannot overflow.
pub const MAX_TIME_NS: i64 = 1 << 62;

/// Whether two times can be the start and the end of something.
pub fn is_interval(start_ns: i64, end_ns: i64) -> bool {
    0 < start_ns && start_ns <= end_ns && end_ns < MAX_TIME_NS
}
