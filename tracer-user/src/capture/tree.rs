//! Decides which processes of a tree are the job's ranks, as they come and go.
//!
//! A rank is a process that has libtorch or CUDA, and is neither a launcher nor another's helper.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::console::say;
use super::options::Options;
use crate::job::{Job, Rank};

/// For how long a process that was passed over may still turn out to be a launcher.
const DOUBT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Worker {
    pub job: Arc<Job>,
    pub rank: Option<Rank>,
    /// Set once it has shown steps or kernels. Its children are then only its helpers.
    pub is_busy: Arc<AtomicBool>,
}

impl Worker {
    pub fn new(job: Arc<Job>, rank: Option<Rank>) -> Self {
        let is_busy = Arc::default();
        Self { job, rank, is_busy }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Traced,
    /// The command that we started, which is traced before it has loaded anything.
    Presumed,
    Launcher,
    /// It is not wanted, since then.
    Passed(Instant),
}

impl Role {
    fn is_settled(self) -> bool {
        matches!(self, Self::Passed(since) if since.elapsed() > DOUBT)
    }
}

/// What one look at the tree has changed.
#[derive(Default)]
pub struct News {
    pub found: Vec<Worker>,
    /// Those that were traced, and have turned out to launch the ranks.
    pub dismissed: Vec<u32>,
}

pub struct Tree<'a> {
    pub root: Arc<Job>,
    options: &'a Options,
    /// Whether a process without a rank is passed over.
    pub needs_ranks: bool,
    known: FxHashMap<u32, (Worker, Role)>,
    /// The ranks that `--ranks` has left out.
    pub unselected: BTreeSet<u32>,
    /// The selected ranks of the processes that had loaded nothing yet at the last look.
    pub starting: Vec<Rank>,
}

/// What a process inherits, and keeps if it is only a fork.
type Likeness = (String, Option<Rank>);

impl<'a> Tree<'a> {
    pub fn new(root: Arc<Job>, options: &'a Options) -> Self {
        Self {
            root,
            options,
            needs_ranks: false,
            known: FxHashMap::default(),
            unselected: BTreeSet::new(),
            starting: Vec::new(),
        }
    }

    pub fn presume(&mut self, root: &Worker) {
        (self.known).insert(root.job.pid(), (root.clone(), Role::Presumed));
    }

    /// Whether there are workers, and all are sure to be passed over.
    pub fn has_only_unwanted(&self) -> bool {
        let mut roles = self
            .known
            .values()
            .map(|it| it.1)
            .filter(|it| *it != Role::Launcher);
        !self.unselected.is_empty() && roles.all(Role::is_settled)
    }

    pub fn look(&mut self) -> News {
        self.starting.clear();
        self.known.retain(|_, (worker, _)| !worker.job.has_exited());
        let mut news = News::default();
        self.visit(Arc::clone(&self.root), None, None, &mut news);
        news
    }

    /// `holder` is the nearest ancestor that was taken for a worker.
    fn visit(
        &mut self,
        job: Arc<Job>,
        parent: Option<&Likeness>,
        mut holder: Option<u32>,
        news: &mut News,
    ) {
        let pid = job.pid();
        let known = self.known.get(&pid);
        if known.is_some_and(|(it, role)| it.is_busy.load(Ordering::Relaxed) || role.is_settled()) {
            return;
        }
        let role = known.map(|it| it.1);
        let likeness = (job.command(), job.rank());
        let is_traceable = || {
            job.libraries()
                .is_ok_and(|all| all.iter().any(|it| it.kind.is_traceable()))
        };
        match role {
            Some(Role::Presumed) if job.is_launcher() => self.dismiss(pid, news),
            Some(Role::Presumed) if !is_traceable() => {}
            Some(Role::Presumed | Role::Traced) => {
                self.known.entry(pid).and_modify(|it| it.1 = Role::Traced);
                holder = Some(pid);
            }
            Some(Role::Passed(_)) => holder = Some(pid),
            Some(Role::Launcher) => {}
            None if self.is_helper(likeness.1, holder, news) => {}
            None if parent == Some(&likeness) || job.is_launcher() => {}
            None if !is_traceable() => {
                let selected = likeness.1.filter(|it| self.options.selects(it.number));
                self.starting.extend(selected);
            }
            None => {
                let worker = Worker::new(Arc::clone(&job), likeness.1);
                self.known.insert(pid, (worker.clone(), Role::Traced));
                holder = Some(pid);
                // Its children may show that it is a launcher.
                self.visit_children(&job, &likeness, holder, news);
                return self.claim(worker, news);
            }
        }
        self.visit_children(&job, &likeness, holder, news);
    }

    fn visit_children(
        &mut self,
        job: &Job,
        likeness: &Likeness,
        holder: Option<u32>,
        news: &mut News,
    ) {
        for child in job.children() {
            self.visit(Arc::new(child), Some(likeness), holder, news);
        }
    }

    /// A process with another rank shows that its holder is a launcher.
    fn is_helper(&mut self, rank: Option<Rank>, holder: Option<u32>, news: &mut News) -> bool {
        let Some((
            Worker {
                job, rank: held, ..
            },
            Role::Traced | Role::Passed(_),
        )) = holder.and_then(|it| self.known.get(&it))
        else {
            return false;
        };
        let is_helper = rank.is_none() || rank == *held;
        if !is_helper {
            let pid = job.pid();
            say(&format!(
                "process {pid} gives its children ranks, so it is taken for a launcher"
            ));
            self.dismiss(pid, news);
        }
        is_helper
    }

    fn dismiss(&mut self, pid: u32, news: &mut News) {
        self.known.entry(pid).and_modify(|it| it.1 = Role::Launcher);
        news.dismissed.push(pid);
    }

    fn claim(&mut self, worker: Worker, news: &mut News) {
        let Some((_, role @ Role::Traced)) = self.known.get_mut(&worker.job.pid()) else {
            return;
        };
        let number = worker.rank.map(|it| it.number);
        if !self.options.selects(number.unwrap_or(0)) || self.needs_ranks && number.is_none() {
            self.unselected.extend(number);
            *role = Role::Passed(Instant::now());
            return;
        }
        // A script that runs the job may still become it, and is then found like any other.
        let root = self.root.pid();
        if self
            .known
            .get(&root)
            .is_some_and(|it| it.1 == Role::Presumed)
        {
            self.known.remove(&root);
            news.dismissed.push(root);
        }
        news.found.push(worker);
    }
}
