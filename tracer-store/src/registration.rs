//! One writer's entry in the [registry](crate::registry), from its arrival to its end.

use std::sync::Arc;

use crate::folder::random_tag;
use crate::lockstep::Track;
use crate::registry::{Entry, FOLDER, now_ns, read};
use crate::writer::ASIDE;
use crate::{Error, Folder, Manifest, held};

/// How often a running writer signs its entry.
const SIGN_EVERY_NS: i64 = 10_000_000_000;

/// One writer's place in a trace.
pub struct Registration {
    pub trace: Arc<Folder>,
    /// It is in the name of each of the writer's files.
    pub tag: String,
    entry: Entry,
}

impl Registration {
    /// `trace` is a folder, and need not be a trace yet.
    pub fn enter(trace: Arc<Folder>, host: String) -> Result<Self, Error> {
        let tag = random_tag();
        let membership = Self {
            trace,
            tag: tag.clone(),
            entry: Entry {
                tag,
                host,
                complete: false,
                alive_ns: now_ns(),
                steps: None,
            },
        };
        membership.write()?;
        Manifest::new(false).write_in(&membership.trace)?;
        Ok(membership)
    }

    /// Call it at least every second or so.
    pub fn stay(&mut self) -> Result<(), Error> {
        if now_ns() - self.entry.alive_ns < SIGN_EVERY_NS {
            return Ok(());
        }
        self.entry.alive_ns = now_ns();
        self.write()
    }

    pub fn show_steps(&mut self, steps: Track) -> Result<(), Error> {
        if self.entry.steps.as_ref() == Some(&steps) {
            return Ok(());
        }
        self.entry.steps = Some(steps);
        self.write()
    }

    /// Whether `entry` is ours, as it is or was.
    pub fn is_own(&self, entry: &Entry) -> bool {
        entry.tag == self.tag
    }

    pub fn finish(mut self) -> Result<(), Error> {
        (self.entry.complete, self.entry.alive_ns) = (true, now_ns());
        self.write()?;
        self.settle().map(drop)
    }

    /// For a writer that has stored nothing. The last to go so removes the trace.
    pub fn withdraw(self) {
        // The caller is already reporting why there is no capture, which matters more.
        let _ = self.trace.remove(&self.path());
        if self.settle().is_ok_and(|others| others == 0) {
            self.trace.remove_all();
        }
    }

    /// Each writer looks after it has written, so of two that end at once, one sees both.
    fn settle(&self) -> Result<usize, Error> {
        let entries = read(self.trace.path())?;
        if !entries.is_empty() && entries.iter().all(|it| it.complete) {
            self.trace.remove_if_empty(held::FOLDER);
            self.trace.remove_if_empty(ASIDE);
            Manifest::new(true).write_in(&self.trace)?;
        }
        Ok(entries.len())
    }

    fn write(&self) -> Result<(), Error> {
        let json = serde_json::to_vec(&self.entry).expect("an entry is plain data");
        self.trace.publish(&self.path(), &json)
    }

    fn path(&self) -> String {
        format!("{FOLDER}/{}.json", self.tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_is_complete_when_its_last_writer_is() {
        let folder = tempfile::tempdir().unwrap();
        let trace = folder.path();
        let is_complete = || Manifest::read(trace).unwrap().complete;
        let enter =
            |host: &str| Registration::enter(Folder::open(trace).unwrap().into(), host.into());
        let [a, b, c] = ["a", "b", "c"].map(|host| enter(host).unwrap());
        a.finish().unwrap();
        // As if `a` had not yet seen the others.
        Manifest::new(true).write(trace).unwrap();
        assert!(!is_complete());
        b.finish().unwrap();
        assert!(!is_complete());
        c.withdraw();
        assert!(is_complete());
    }
}
