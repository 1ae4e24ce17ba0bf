//! How far one clock is ahead of another, as that changes.

/// Times on the clock itself, in order, each with its offset then. Without any, it is 0.
#[derive(Clone, Debug, Default)]
pub struct Offsets(pub Vec<(i64, i64)>);

impl Offsets {
    pub fn at(&self, time_ns: i64) -> i64 {
        let knots = &self.0[..];
        let next = knots.partition_point(|it| it.0 <= time_ns);
        // Beyond the ends, the drift over the whole is the best guess.
        let (a, b) = match knots {
            [] => return 0,
            [only] => return only.1,
            [first, .., last] if next == 0 || next == knots.len() => (first, last),
            _ => (&knots[next - 1], &knots[next]),
        };
        let along = time_ns.saturating_sub(a.0) as f64 / (b.0 - a.0) as f64;
        a.1.saturating_add((along * (b.1 - a.1) as f64) as i64)
    }

    /// The same instant on the other clock. An impossible time stays so.
    pub fn correct(&self, time_ns: i64) -> i64 {
        match time_ns {
            ..=0 | i64::MAX => time_ns,
            _ => time_ns.saturating_sub(self.at(time_ns)),
        }
    }

    pub fn drift_ns(&self) -> i64 {
        let ends = self.0.first().zip(self.0.last());
        ends.map_or(0, |(first, last)| last.1 - first.1)
    }
}
