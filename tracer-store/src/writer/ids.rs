//! Ids that are unique in a whole trace, with no word between the writers of its ranks.
//!
//! From the top bit down: 0, the serial's high 10 bits, 17 bits of rank, 2 of table, and the
//! serial's low 34. So ids stay under 2^53, where JavaScript and `float64` hold them exactly, for
//! the first 17 billion rows of a rank's table, and stay unique after that.
//!
//! A rank's later attempts fill the high 10 bits from their other end. The two would meet only in an
//! attempt with billions of rows after hundreds of restarts.

use crate::rows::Serial;
use crate::sites::SiteId;

const SERIAL_BITS: u32 = 34;
const TABLE_BITS: u32 = 2;
const RANK_BITS: u32 = 17;
const HIGH_BITS: u32 = 10;

pub const MAX_ATTEMPTS: u32 = 1 << HIGH_BITS;
pub const MAX_RANK: i32 = (1 << RANK_BITS) - 1;

/// The tables whose rows have ids.
#[derive(Clone, Copy)]
pub enum IdSpace {
    Ops,
    Calls,
    Kernels,
    Copies,
}

impl IdSpace {
    pub fn id(self, (rank, attempt): (i32, u32), serial: Serial) -> i64 {
        let low = serial.get() & ((1 << SERIAL_BITS) - 1);
        let attempt = attempt.reverse_bits() >> (u32::BITS - HIGH_BITS);
        let high = serial.get() >> SERIAL_BITS | u64::from(attempt);
        let space = (high << RANK_BITS | rank as u64) << TABLE_BITS | self as u64;
        (space << SERIAL_BITS | low) as i64
    }
}

/// No table bits are left for sites, so they take serials that no copies reach.
pub fn of_site(owner: (i32, u32), SiteId(number): SiteId) -> i64 {
    let serial = Serial::from(number).saturating_add(1 << (SERIAL_BITS - 1));
    IdSpace::Copies.id(owner, serial)
}

/// The bits in which one owner's id for a row differs from another's.
pub fn difference(one: (i32, u32), other: (i32, u32)) -> i64 {
    IdSpace::Ops.id(one, Serial::MIN) ^ IdSpace::Ops.id(other, Serial::MIN)
}

#[cfg(test)]
mod tests {
    use super::IdSpace::*;
    use super::*;

    #[test]
    fn ids_are_positive_distinct_and_exact_as_floats_for_17_billion_rows() {
        let mut seen = std::collections::HashSet::new();
        for space in [Ops, Calls, Kernels, Copies] {
            for rank in [0, 1, 2, MAX_RANK] {
                for serial in [1, 2, (1 << 34) - 1, 1 << 34, (1 << 34) + 1, (1 << 44) - 1] {
                    let id = space.id((rank, 0), Serial::new(serial).unwrap());
                    assert!(id > 0 && seen.insert(id));
                    assert_eq!(id < 1 << 53, serial < 1 << 34);
                }
                for attempt in [1, 2, 100] {
                    let id = space.id((rank, attempt), Serial::MIN);
                    assert!(id > 0 && seen.insert(id));
                }
            }
        }
    }
}
