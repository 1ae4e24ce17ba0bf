//! Follows the processes under those that the user named, as they come and go.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tracer_process::job::{Group, Groups, Hint, Job, LibraryKind, ServerRole, ServerTitle};

use super::status::Seen;

/// Over how long a process's use of the CPU is measured.
const SAMPLE: Duration = Duration::from_millis(300);
/// One that uses less of a core than this only waits, and perhaps reports progress.
const ASLEEP: f64 = 0.15;

/// A process that has libtorch or CUDA, and is not known by name to be no worker.
pub struct Candidate {
    pub job: Arc<Job>,
    pub seen: Seen,
    /// Whether any process under it runs, and so may be on its way to being a worker.
    pub has_lively_child: bool,
}

/// What is kept of a process from one look to the next.
struct Known {
    job: Arc<Job>,
    /// What is below holds for as long as this stays, since an `exec` changes it.
    command: String,
    is_traceable: bool,
    groups: Option<Groups>,
    /// It is kept when the group is destroyed.
    group: Option<Group>,
    sampled: (Instant, Duration),
    /// Its share of a core, in the last sample.
    load: Option<f64>,
}

pub struct Tree {
    pub roots: Vec<Arc<Job>>,
    known: FxHashMap<u32, Known>,
    /// As of the last look. Each comes after its ancestors.
    pub candidates: Vec<Candidate>,
    /// The ranks in the environments of processes that have loaded nothing yet.
    pub starting: Vec<Hint>,
}

impl Tree {
    pub fn new(roots: Vec<Arc<Job>>) -> Self {
        let mut tree = Self {
            roots,
            known: FxHashMap::default(),
            candidates: Vec::new(),
            starting: Vec::new(),
        };
        tree.look();
        tree
    }

    pub fn has_exited(&self) -> bool {
        self.roots.iter().all(|it| it.has_exited())
    }

    /// `None` also for a process that has exited.
    pub fn candidate(&self, pid: u32) -> Option<&Candidate> {
        self.candidates.iter().find(|it| it.job.pid() == pid)
    }

    pub fn look(&mut self) {
        let mut earlier = std::mem::take(&mut self.known);
        earlier.retain(|_, it| !it.job.has_exited());
        (self.candidates, self.starting) = Default::default();
        for root in self.roots.clone() {
            self.visit(root, None, &mut earlier);
        }
    }

    /// Returns whether the process, or one under it, runs.
    fn visit(
        &mut self,
        job: Arc<Job>,
        mut elder: Option<usize>,
        earlier: &mut FxHashMap<u32, Known>,
    ) -> bool {
        let pid = job.pid();
        let is_given = self.roots.iter().any(|it| it.pid() == pid);
        if self.known.contains_key(&pid) || job.has_exited() || !is_given && job.is_helper() {
            return false;
        }
        let known = Known::refresh(earlier.remove(&pid), job);
        let (job, hint, load) = (Arc::clone(&known.job), known.job.hint(), known.load);
        let place = self.candidates.len();
        let title = ServerTitle::of(&known.command);
        let is_front_end = title.is_some_and(|it| it.role == ServerRole::FrontEnd);
        let is_candidate = known.is_traceable && !job.is_launcher() && !is_front_end;
        if is_candidate {
            let seen = Seen {
                elder: elder.replace(place),
                is_given,
                title,
                group: known.group,
                hint: hint.map(|it| it.number),
                is_asleep: load.is_some_and(|it| it < ASLEEP),
                is_lively: load > Some(0.0),
                ..Seen::default()
            };
            let (job, has_lively_child) = (Arc::clone(&job), false);
            self.candidates.push(Candidate {
                job,
                seen,
                has_lively_child,
            });
        } else if !known.is_traceable {
            self.starting.extend(hint);
        }
        self.known.insert(pid, known);

        let mut has_lively_child = false;
        // An invitation is for the one process.
        for child in job.children().filter(|_| job.invitation.is_none()) {
            has_lively_child |= self.visit(Arc::new(child), elder, earlier);
        }
        if is_candidate {
            self.candidates[place].has_lively_child = has_lively_child;
        }
        has_lively_child || load != Some(0.0)
    }
}

impl Known {
    fn refresh(known: Option<Self>, job: Arc<Job>) -> Self {
        let command = job.command();
        let mut it = known.unwrap_or_else(|| Self {
            command: command.clone(),
            is_traceable: false,
            groups: None,
            group: None,
            sampled: (Instant::now(), job.cpu_time()),
            load: None,
            job,
        });
        // A process that exits has no command.
        if command != it.command && !command.is_empty() {
            (it.command, it.is_traceable, it.groups) = (command, false, None);
        }
        let (since, used) = it.sampled;
        if since.elapsed() >= SAMPLE {
            it.sampled = (Instant::now(), it.job.cpu_time());
            it.load = Some(
                it.sampled
                    .1
                    .saturating_sub(used)
                    .div_duration_f64(since.elapsed()),
            );
        }
        if it.groups.is_none() && (!it.is_traceable || it.sampled.0 != since) {
            let libraries = it.job.libraries().unwrap_or_default();
            it.is_traceable |= libraries.iter().any(|it| it.kind.is_traceable());
            let has_torch = libraries.iter().any(|it| it.kind == LibraryKind::Torch);
            it.groups = has_torch.then(|| Groups::find(&it.job)).flatten();
        }
        let now = it
            .groups
            .as_ref()
            .and_then(|groups| groups.default(it.group));
        it.group = now.or(it.group);
        it
    }
}
