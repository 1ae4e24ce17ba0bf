//! Replays a parsed file through the join, into one rank for each of its processes.

mod exported;
mod links;
mod metadata;
mod overlong;
mod rank;
mod steps;
mod unmarked;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tracer_store::losses::Loss;
use tracer_store::rows::NamedSink;
use tracer_store::writer::{Attempt, Writer};
use tracer_store::{Folder, Progress};

use self::rank::{Rank, Records};
use crate::flaws::Flaws;
use crate::parsed::{Parsed, Process, UsualStep};

pub struct Replayer<'a> {
    trace: &'a Path,
    folder: Arc<Folder>,
    ranks: BTreeMap<i32, Cycles>,
    /// Kernels and copies whose launch their file lacks.
    pub unlaunched: u64,
    step_on: Option<&'a str>,
    /// Why that gave a process no steps.
    pub complaint: Option<String>,
}

/// What has been stored of one rank.
#[derive(Default)]
struct Cycles {
    next: Attempt,
    /// The numbers of each cycle's steps.
    steps: Vec<Range<i64>>,
    usual: Option<UsualStep>,
    counts: Progress,
}

impl<'a> Replayer<'a> {
    pub fn new(trace: &'a Path, step_on: Option<&'a str>) -> Result<Self> {
        Ok(Self {
            trace,
            folder: Arc::new(Folder::for_writing(trace)?),
            ranks: BTreeMap::new(),
            unlaunched: 0,
            step_on,
            complaint: None,
        })
    }

    /// `ranks` has one for each process that is wanted. `progress` takes the share that has been
    /// stored. Returns what was wrong with the file.
    pub fn add(
        &mut self,
        mut parsed: Parsed,
        ranks: &[Option<i32>],
        file: &str,
        progress: &dyn Fn(f64),
    ) -> Result<Flaws> {
        if self.step_on.is_some() {
            parsed.processes.iter_mut().for_each(|it| it.steps.clear());
        }
        let (clock, total) = (parsed.clock(), parsed.len());
        let replaced = parsed.names.take_replaced();
        parsed.flaws.add(Loss::TooManyNames, replaced);
        let (hosts, memory) = (parsed.hosts.finish()?, parsed.memory.finish()?);
        let (work, exported) = (parsed.work.finish()?, parsed.exported.finish()?);
        let mut records = Records {
            hosts: hosts.merge()?,
            memory: memory.merge()?,
            work: work.merge()?,
            exported: exported.merge()?,
            taken: 0,
            progress: &|taken| progress(taken as f64 / total as f64),
        };
        // What is wrong with the file as a whole is put down to its first rank.
        let (mut flaws, mut all_flaws) = (parsed.flaws, Flaws::default());
        for ((process, &rank), slot) in parsed.processes.iter().zip(ranks).zip(0..) {
            let Some(rank) = rank else {
                records.skip(slot)?;
                continue;
            };
            let cycles = self.ranks.entry(rank).or_default();
            cycles.usual = cycles.usual.max(process.op_starts.usual(&process.steps));
            let row = metadata::process_row(process, rank, parsed.tool, file);
            let attempt = cycles.attempt_for(process);
            let mut writer = Writer::for_attempt(Arc::clone(&self.folder), row, attempt.clone())?;
            process.world_size.inspect(|&it| writer.in_group_of(it));
            std::mem::swap(writer.names(), &mut parsed.names);
            let mut rank = Rank::new(slot, process, clock, &mut writer);
            rank.step_on = self.step_on;
            rank.replay(&mut records, &parsed.shapes, cycles.usual, self.trace)?;
            self.complaint = self.complaint.take().or(rank.complaint.take());
            flaws.add(Loss::InvalidTime, rank.invalid);
            flaws.add(Loss::Overlong, rank.overlong);
            self.unlaunched += rank.unlaunched.iter().sum::<u64>();
            let counts = rank.finish(&flaws)?;
            cycles.add(process, &attempt, writer.next_attempt(), counts);
            all_flaws.append(std::mem::take(&mut flaws));
            std::mem::swap(writer.names(), &mut parsed.names);
        }
        Ok(all_flaws)
    }

    /// For each rank.
    pub fn counts(&self) -> BTreeMap<i32, Progress> {
        (self.ranks.iter().map(|(&rank, it)| (rank, it.counts))).collect()
    }
}

impl Cycles {
    /// A cycle keeps the numbers of its steps, unless they are taken. Then it counts on.
    fn attempt_for(&self, process: &Process) -> Attempt {
        let is_free = |&step: &u32| !self.steps.iter().any(|it| it.contains(&step.into()));
        let keeps_numbers = !process.steps.is_empty() && process.steps.keys().all(is_free);
        let after_all = self.steps.iter().map(|it| it.end).max();
        Attempt {
            first_step: after_all.filter(|_| !keeps_numbers).unwrap_or(0),
            ..self.next.clone()
        }
    }

    fn add(&mut self, process: &Process, own: &Attempt, next: Attempt, counts: Progress) {
        let first = own.first_step + process.steps.keys().next().map_or(0, |&it| it.into());
        // Rows after the last step have a number too, unless the file marks its steps.
        let end = next.first_step - i64::from(!process.steps.is_empty());
        self.steps.push(first..end);
        let tag = "cycle".to_owned();
        self.next = Attempt { tag, ..next };
        let sum = &mut self.counts;
        (sum.ops, sum.calls) = (sum.ops + counts.ops, sum.calls + counts.calls);
        (sum.kernels, sum.steps) = (sum.kernels + counts.kernels, sum.steps + counts.steps);
        (sum.lost, sum.bytes) = (sum.lost + counts.lost, sum.bytes + counts.bytes);
    }
}
