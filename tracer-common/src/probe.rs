//! What the eBPF program and the collector agree on.

use bytemuck::{Pod, Zeroable};

/// The size of the ring of hits: about a second of the busiest job.
pub const RING_BYTES: u32 = 16 << 20;

/// How many functions have a count of their own of the starts that found the ring full.
pub const COUNTED_FUNCTIONS: u32 = 1 << 15;

/// The most bytes of a name that a [`NamedHit`] carries, its terminator included.
pub const NAME_BYTES: usize = 384;

/// The one entry of the `SETTINGS` map.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Settings {
    /// Identifies the job's pid namespace, so that thread ids are the ones that CUPTI reports.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    /// The job's pid in that namespace, or zero while nothing is to be recorded.
    pub recorded_pid: u64,
}

/// What a hit on a site means.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// A function starts.
    Enter,
    /// A function is about to return.
    Exit,
    /// An exception has been caught.
    Catch,
    /// A boxed operator starts, with its `OperatorHandle` as the first argument.
    EnterBoxedFirst,
    /// The same, with the handle as the second argument.
    EnterBoxedSecond,
    /// `record_function` is asked for a range. Only the kernel sees this.
    RangeRequested,
    /// The range now exists.
    RangeOpened,
    /// The `RecordFunction` in the first argument ends.
    RangeEnded,
    /// The `RecordFunction` in the third argument starts, with the name in the first.
    RangeStarted,
    /// An NVTX range starts, with its name in the first argument.
    Push,
    /// The thread's innermost NVTX range ends.
    Pop,
    /// A function starts, and its [`Arguments`] follow the hit.
    EnterWithArguments,
    /// The same, with the word that the first argument points to in its place.
    EnterWithPointee,
}

impl Action {
    /// Whether it can only end something.
    #[inline(always)]
    pub const fn is_end(self) -> bool {
        matches!(
            self,
            Self::Exit | Self::Catch | Self::RangeEnded | Self::Pop
        )
    }

    #[inline(always)]
    pub const fn from_byte(byte: u8) -> Option<Self> {
        Some(match byte {
            0 => Self::Enter,
            1 => Self::Exit,
            2 => Self::Catch,
            3 => Self::EnterBoxedFirst,
            4 => Self::EnterBoxedSecond,
            5 => Self::RangeRequested,
            6 => Self::RangeOpened,
            7 => Self::RangeEnded,
            8 => Self::RangeStarted,
            9 => Self::Push,
            10 => Self::Pop,
            11 => Self::EnterWithArguments,
            12 => Self::EnterWithPointee,
            _ => return None,
        })
    }
}

/// An action, and the collector's 24-bit number for the function that the site is in.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Tag(u32);

impl Tag {
    pub const fn new(action: Action, function: u32) -> Self {
        Self(function << 8 | action as u32)
    }

    #[inline(always)]
    pub const fn action(self) -> Option<Action> {
        Action::from_byte(self.0 as u8)
    }

    #[inline(always)]
    pub const fn function(self) -> u32 {
        self.0 >> 8
    }
}

/// The x86 status flags that a conditional jump can test.
#[derive(Clone, Copy, Debug)]
pub struct Flags {
    pub carry: bool,
    pub parity: bool,
    pub zero: bool,
    pub sign: bool,
    pub overflow: bool,
}

/// A truth table over [`Flags`]. It lets a site on a conditional jump count one direction only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition(u32);

impl Condition {
    pub const ALWAYS: Self = Self(u32::MAX);

    pub fn when(holds: impl Fn(Flags) -> bool) -> Self {
        let flags = |row: u32| Flags {
            carry: row & 1 != 0,
            parity: row & 2 != 0,
            zero: row & 4 != 0,
            sign: row & 8 != 0,
            overflow: row & 16 != 0,
        };
        Self((0..32).fold(0, |table, row| table | u32::from(holds(flags(row))) << row))
    }

    #[inline(always)]
    pub const fn holds(self, rflags: u64) -> bool {
        let row = rflags & 1 | rflags >> 1 & 2 | rflags >> 4 & 12 | rflags >> 7 & 16;
        self.0 >> row & 1 != 0
    }
}

/// All that the program knows of a site, passed as its attach cookie to spare a map lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cookie(pub u64);

impl Cookie {
    pub const fn new(tag: Tag, condition: Condition) -> Self {
        Self((condition.0 as u64) << 32 | tag.0 as u64)
    }

    #[inline(always)]
    pub const fn tag(self) -> Tag {
        Tag(self.0 as u32)
    }

    #[inline(always)]
    pub const fn condition(self) -> Condition {
        Condition((self.0 >> 32) as u32)
    }
}

/// How every record in the ring starts.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Hit {
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    /// The stack pointer or, for a range, the address of its object.
    pub address: u64,
    /// How many hits had found the ring full by then. A change marks a gap in the stream.
    pub dropped: u64,
    pub tid: u32,
    pub tag: Tag,
}

/// A hit that names a boxed operator or a range. The record stops where the name does: it has no
/// name bytes if the job's memory could not be read, and else ends in a zero byte.
#[repr(C)]
pub struct NamedHit {
    pub hit: Hit,
    pub name: [u8; NAME_BYTES],
}

/// A function's first integer arguments: six from registers, and one from the stack.
pub type Arguments = [u64; 7];

#[repr(C)]
pub struct HitWithArguments {
    pub hit: Hit,
    pub arguments: Arguments,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_reads_each_flag_from_its_bit_of_rflags() {
        type Flag = fn(Flags) -> bool;
        let bits: [(u32, Flag); 5] = [
            (0, |flags| flags.carry),
            (2, |flags| flags.parity),
            (6, |flags| flags.zero),
            (7, |flags| flags.sign),
            (11, |flags| flags.overflow),
        ];
        for (bit, flag) in bits {
            for rflags in 0..1 << 12 {
                assert_eq!(Condition::when(flag).holds(rflags), rflags >> bit & 1 == 1);
            }
        }
    }

    #[test]
    fn a_cookie_gives_back_its_parts() {
        for action in (0..=u8::MAX).filter_map(Action::from_byte) {
            let condition = Condition::when(|flags| flags.zero);
            let cookie = Cookie::new(Tag::new(action, 0xab_cdef), condition);
            assert_eq!(cookie.tag().action(), Some(action));
            assert_eq!(cookie.tag().function(), 0xab_cdef);
            assert_eq!(cookie.condition(), condition);
        }
    }
}
