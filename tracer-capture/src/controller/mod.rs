//! Decides when each source is on. All of it is a pure function of the time and the job's steps.

mod budget;
mod meter;
pub mod stopwatch;
mod timetable;

pub use self::budget::{Budget, Plan, RankBudget};
pub use self::meter::{Meter, Status, Usage};
pub use self::timetable::Timetable;

/// Which of the costly sources are on. The step probe always is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mode {
    pub ops: bool,
    pub device: bool,
}

impl Mode {
    pub const OFF: Self = Self {
        ops: false,
        device: false,
    };
    pub const DEVICE: Self = Self {
        ops: false,
        device: true,
    };
    pub const ALL: Self = Self {
        ops: true,
        device: true,
    };
}

pub enum Pace<'a> {
    Steady,
    Windows(Timetable),
    Budget(RankBudget<'a>, Meter),
}
