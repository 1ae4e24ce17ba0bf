//! The least and the greatest of some times or ids.

#[derive(Clone, Copy, Default)]
pub struct Extent(pub Option<(i64, i64)>);

impl Extent {
    #[inline]
    pub fn add(&mut self, (start_ns, end_ns): (i64, i64)) {
        let (first, last) = self.0.get_or_insert((start_ns, end_ns));
        (*first, *last) = (start_ns.min(*first), end_ns.max(*last));
    }

    pub fn union(mut self, other: Self) -> Self {
        other.0.inspect(|&times| self.add(times));
        self
    }
}
