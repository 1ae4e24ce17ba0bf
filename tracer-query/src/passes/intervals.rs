//! How intervals of several classes mix, and how that time falls into frames.

pub(super) use tracer_join::intervals::{Span, Union, length_within, within};

/// Which of up to four classes are active, a bit for each.
pub(super) type Mix = usize;

/// Takes intervals of four classes in order of start, and cuts the time that they cover into
/// stretches of one mix. Everything before `now` has been passed on.
pub(super) struct Mixer {
    now: i64,
    ends: [i64; 4],
}

impl Default for Mixer {
    fn default() -> Self {
        Self {
            now: i64::MIN,
            ends: [i64::MIN; 4],
        }
    }
}

impl Mixer {
    #[inline]
    pub(super) fn add(&mut self, class: usize, span: &Span, stretch: impl FnMut(Span, Mix)) {
        self.advance(span.start, stretch);
        self.ends[class] = self.ends[class].max(span.end);
    }

    /// Passes on what lies before `time`.
    #[inline]
    pub(super) fn advance(&mut self, time: i64, mut stretch: impl FnMut(Span, Mix)) {
        while self.now < time {
            let (mut mix, mut until) = (0, time);
            for class in 0..self.ends.len() {
                if self.ends[class] > self.now {
                    mix |= 1 << class;
                    until = until.min(self.ends[class]);
                }
            }
            if mix != 0 {
                stretch(self.now..until, mix);
            }
            self.now = until;
        }
    }
}

/// The time of each mix.
#[derive(Clone, Copy, Default)]
pub(super) struct Times([i64; 16]);

impl Times {
    /// How long any of the classes `any` was active while none of `but` was.
    pub(super) fn of(&self, any: Mix, but: Mix) -> i64 {
        let mixes = (0..self.0.len()).filter(|mix| mix & any != 0 && mix & but == 0);
        mixes.map(|mix| self.0[mix]).sum()
    }
}

/// Shares stretches out among frames of time, such as steps. Stretches come in order of start.
pub(super) struct Frames {
    /// In order of start, each with its frame. A frame may have several, or none.
    pieces: Vec<(Span, usize)>,
    /// How many of the pieces have begun, and the places of those among them that are not over.
    begun: usize,
    open: Vec<usize>,
    pub(super) times: Vec<Times>,
}

impl Frames {
    /// Of each frame, only the part within `watched`, a finished [`Union`], counts.
    pub(super) fn new(frames: impl Iterator<Item = Span>, watched: &[Span]) -> Self {
        let (mut pieces, mut times) = (Vec::new(), Vec::new());
        for frame in frames {
            pieces.extend(within(&frame, watched).map(|piece| (piece, times.len())));
            times.push(Times::default());
        }
        pieces.sort_unstable_by_key(|(piece, _)| piece.start);
        Self {
            pieces,
            begun: 0,
            open: Vec::new(),
            times,
        }
    }

    /// Adds a frame that is made of `pieces`.
    pub(super) fn and_one_of(mut self, pieces: &[Span]) -> Self {
        let frame = self.times.len();
        self.times.push(Times::default());
        (self.pieces).extend(pieces.iter().map(|it| (it.clone(), frame)));
        self.pieces.sort_by_key(|(piece, _)| piece.start);
        self
    }

    #[inline]
    pub(super) fn add(&mut self, stretch: &Span, mix: Mix) {
        while (self.pieces.get(self.begun)).is_some_and(|it| it.0.start < stretch.end) {
            self.open.push(self.begun);
            self.begun += 1;
        }
        self.open.retain(|&at| {
            let (piece, frame) = &self.pieces[at];
            let shared = piece.end.min(stretch.end) - piece.start.max(stretch.start);
            self.times[*frame].0[mix] += shared.max(0);
            piece.end > stretch.start
        });
    }
}
