//! Tries a probe on a function of our own.

use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use tracer_common::probe::{Action, Condition, Cookie, Tag};
use tracer_process::job::{Job, Mapped};

use super::Probes;
use super::program::Point;

#[inline(never)]
extern "C" fn guinea_pig() -> u32 {
    black_box(std::process::id())
}

impl Probes {
    pub fn try_out(mut self) -> Result<()> {
        let function: extern "C" fn() -> u32 = black_box(guinea_pig);
        let (address, pid) = (function as usize as u64, std::process::id());
        let mut maps = Process::myself()?.maps()?.into_iter();
        let map = maps.find(|it| (it.address.0..it.address.1).contains(&address));
        let map = map.context("our own code is not mapped")?;
        let file = Mapped::of(pid, &map).context("our own code is in no file")?;
        let site = Point {
            file_offset: address - map.address.0 + map.offset,
            semaphore: 0,
            cookie: Cookie::new(Tag::new(Action::Enter, 0), Condition::ALWAYS),
        };
        let _links = self.program.attach(&file.open()?, &[site], pid)?;
        self.start(Job::open(pid)?.namespace()?)?;
        function();
        let mut hits = 0;
        self.program.drain(2, |_| hits += 1);
        ensure!(hits == 1, "a probe fired {hits} times for one call");
        Ok(())
    }
}
