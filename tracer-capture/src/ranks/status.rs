//! Decides which processes are the job's ranks, and under which numbers. It is a pure function of
//! what they have been seen to do.

use std::collections::BTreeMap;

use tracer_process::job::{Group, ServerRole, ServerTitle};

use crate::session::mailbox::Work;

/// A process that has libtorch or CUDA.
#[derive(Clone, Copy, Debug, Default)]
pub struct Seen {
    /// The place of its nearest ancestor among the processes, which is before its own.
    pub elder: Option<usize>,
    /// Whether the user gave its pid.
    pub is_given: bool,
    /// Its part in an inference server.
    pub title: Option<ServerTitle>,
    pub group: Option<Group>,
    /// The rank in the environment that it started with.
    pub hint: Option<u32>,
    /// Whether it uses hardly any of a core, and whether it uses any. Neither, until measured.
    pub is_asleep: bool,
    pub is_lively: bool,
    pub work: Work,
    /// What it must show to be a rank, for what it has been before.
    pub needs: Work,
    /// The rank that it has so far.
    pub number: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankStatus {
    /// The job says so.
    Rank(u32),
    /// It has no rank of its own, and is given this one.
    Guess(u32),
    /// It is recorded aside, until it shows the work that it `needs` to be a rank.
    /// `is_promising` says whether that is worth starting.
    Trial {
        needs: Work,
        is_promising: bool,
    },
    Helper,
    /// The process at this place has the rank that it claims.
    Taken(u32, usize),
}

impl Seen {
    /// A group of one says nothing of the process's place among others.
    pub fn grouped(&self) -> Option<u32> {
        Some(self.group.filter(|it| it.size != Some(1))?.rank)
    }

    /// Whether it takes its steps together with rank 0. A server's other replicas do not.
    pub fn is_in_lockstep(&self, status: RankStatus) -> bool {
        matches!(status, RankStatus::Rank(rank) if self.title.is_none() || self.grouped() == Some(rank))
    }

    /// Whether it runs a server's model, though no request may have come. An engine that does so
    /// itself has a group, and one with workers has none.
    fn serves(&self) -> bool {
        self.title
            .is_some_and(|it| it.role == ServerRole::Worker || self.group.is_some())
    }
}

impl RankStatus {
    pub fn number(self) -> Option<u32> {
        match self {
            Self::Rank(number) | Self::Guess(number) => Some(number),
            _ => None,
        }
    }
}

/// The data-parallel rank of a server's worker, from its own title or its engine's.
fn replica(it: &Seen, all: &[Seen]) -> Option<u32> {
    it.title?.replica.or_else(|| all[it.elder?].title?.replica)
}

/// Whether replicas each have a group of their own, and so the same ranks in it.
fn has_separate_replicas(all: &[Seen]) -> bool {
    let mut replicas = BTreeMap::new();
    let mut known = all
        .iter()
        .filter_map(|it| it.grouped().zip(replica(it, all)));
    known.any(|(rank, replica)| *replicas.entry(rank).or_insert(replica) != replica)
}

/// Without `may_guess`, as in a trace that another capture made, only the job gives ranks.
pub fn decide(all: &[Seen], may_guess: bool) -> Vec<RankStatus> {
    let elders = |it: &Seen| std::iter::successors(it.elder, |&it| all[it].elder);
    // A fork has its parent's title.
    let serves = |it: &Seen| it.serves() && !elders(it).any(|at| all[at].serves());
    let is_worker = |it: &Seen| it.work == Work::StepsOrKernels || serves(it);
    // A child inherits its parent's environment, and a fork its memory too.
    let own = |it: &Seen, rank: fn(&Seen) -> Option<u32>| {
        rank(it).filter(|_| it.is_given || it.elder.is_none_or(|at| rank(&all[at]) != rank(it)))
    };
    let are_separate = has_separate_replicas(all);
    let grouped = |it: &Seen| {
        let first = replica(it, all).filter(|_| are_separate).zip(it.group);
        let first = first.and_then(|(replica, group)| replica.checked_mul(group.size?));
        own(it, Seen::grouped)?.checked_add(first.unwrap_or(0))
    };
    let hinted = |it: &Seen| own(it, |it| it.hint);

    let mut launches = vec![false; all.len()];
    for it in all {
        if grouped(it).or(hinted(it)).is_some() || is_worker(it) {
            elders(it).for_each(|at| launches[at] = true);
        }
    }
    let mut hosts_server = vec![false; all.len()];
    for it in all.iter().filter(|it| it.title.is_some()) {
        elders(it).for_each(|at| (hosts_server[at], launches[at]) = (true, true));
    }
    // A process outside the group takes none of the group's numbers, not even another node's.
    let sizes = all.iter().filter(|it| grouped(it).is_some());
    let lowest = sizes.filter_map(|it| it.group?.size).max().unwrap_or(0);
    let is_child = |it: &Seen| !it.is_given && it.elder.is_some();
    let needs = |at: usize| match &all[at] {
        it if serves(it) => Work::Little,
        _ if launches[at] => Work::StepsOrKernels,
        it if is_child(it) || lowest > 0 && !it.is_given => it.needs.max(Work::Operators),
        it => it.needs,
    };
    let is_launcher = |at| needs(at) == Work::StepsOrKernels && !is_worker(&all[at]);

    let mut statuses = vec![None; all.len()];
    let mut holders = BTreeMap::new();
    // Whoever has a rank already comes first to it.
    let mut order: Vec<_> = (0..all.len()).collect();
    order.sort_by_key(|&at| (grouped(&all[at]).is_none(), all[at].number.is_none()));
    for &at in &order {
        let is_own = |&hint: &u32| !is_launcher(at) && (!launches[at] || hint >= lowest);
        let (group, hint) = (grouped(&all[at]), hinted(&all[at]).filter(is_own));
        let mut claims = [group, hint].into_iter().flatten();
        statuses[at] = match claims.find(|it| !holders.contains_key(it)) {
            Some(rank) => {
                holders.insert(rank, at);
                Some(RankStatus::Rank(rank))
            }
            // Siblings may have inherited one hint.
            None => group.map(|it| RankStatus::Taken(it, holders[&it])),
        };
    }

    order.sort_by_key(|&at| (all[at].number.is_none(), at));
    for at in order {
        let (it, needs) = (&all[at], needs(at));
        let waits = |at: usize| all[at].is_asleep && all[at].group.is_none();
        let is_promising = match hosts_server[at] {
            // A script that has started a server may also train.
            true => it.is_given && it.title.is_none(),
            false if it.title.is_some() => true,
            false => !launches[at] && elders(it).all(waits) && (it.is_lively || it.is_given),
        };
        let status = match statuses[at] {
            Some(status) => status,
            None if hosts_server[at] && it.title.is_some() && !is_worker(it) => RankStatus::Helper,
            None if is_child(it) && !is_worker(it) && elders(it).any(|at| is_worker(&all[at])) => {
                RankStatus::Helper
            }
            None if !may_guess && is_worker(it) => RankStatus::Helper,
            None if !may_guess || it.work < needs => RankStatus::Trial {
                needs,
                is_promising,
            },
            None => {
                let wishes = [replica(it, all), it.number, it.hint].into_iter().flatten();
                let mut numbers = wishes.chain(lowest..).filter(|&it| it >= lowest);
                let number = numbers
                    .find(|it| !holders.contains_key(it))
                    .unwrap_or(lowest);
                holders.insert(number, at);
                RankStatus::Guess(number)
            }
        };
        statuses[at] = Some(status);
    }
    statuses.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::RankStatus::*;
    use super::*;

    const ASIDE: RankStatus = trial(Work::StepsOrKernels, false);
    const TRIED: RankStatus = trial(Work::Operators, true);

    const fn trial(needs: Work, is_promising: bool) -> RankStatus {
        Trial {
            needs,
            is_promising,
        }
    }

    fn root() -> Seen {
        Seen {
            is_given: true,
            is_asleep: true,
            number: Some(0),
            ..Seen::default()
        }
    }

    fn child(elder: usize) -> Seen {
        Seen {
            elder: Some(elder),
            is_lively: true,
            ..Seen::default()
        }
    }

    impl Seen {
        fn in_group(self, rank: u32, size: u32) -> Self {
            let (size, is_asleep) = (Some(size), false);
            Self {
                group: Some(Group { rank, size }),
                is_asleep,
                ..self
            }
        }

        fn with_hint(self, rank: u32) -> Self {
            Self {
                hint: Some(rank),
                ..self
            }
        }

        fn titled(self, command: &str) -> Self {
            let title = ServerTitle::of(command);
            Self { title, ..self }
        }

        fn working(self) -> Self {
            Self {
                work: Work::StepsOrKernels,
                ..self
            }
        }
    }

    #[test]
    fn a_parent_in_the_group_is_a_rank_and_its_forks_are_not() {
        let parent = root().in_group(0, 2).working();
        let all = [parent, child(0).in_group(1, 2), child(0).in_group(0, 2)];
        assert_eq!(decide(&all, true), [Rank(0), Rank(1), Helper]);
    }

    #[test]
    fn a_parent_outside_the_group_gives_way_whatever_its_environment() {
        let slurm = |it: Seen| it.with_hint(3);
        let starting = [root(), child(0), child(0)].map(slurm);
        assert_eq!(decide(&starting, true), [Rank(3), TRIED, TRIED]);
        let joined = [root(), child(0).in_group(1, 2), child(0).in_group(0, 2)].map(slurm);
        assert_eq!(decide(&joined, true), [ASIDE, Rank(1), Rank(0)]);
        let needs = Work::StepsOrKernels;
        let left = Seen {
            needs,
            ..slurm(root())
        };
        assert_eq!(decide(&[left], true), [trial(needs, true)]);
    }

    #[test]
    fn a_parent_that_works_is_kept_beyond_the_group() {
        let all = [root().working(), child(0).in_group(0, 4)];
        assert_eq!(decide(&all, true), [Guess(4), Rank(0)]);
        assert_eq!(
            decide(&all.map(|it| it.with_hint(1)), true),
            [Guess(4), Rank(0)]
        );
    }

    #[test]
    fn siblings_with_one_hint_are_all_recorded_until_their_group_forms() {
        let sibling = Seen::default().with_hint(3);
        assert_eq!(decide(&[sibling; 2], true), [Rank(3), Guess(0)]);
        let joined = [sibling.in_group(1, 2), sibling.in_group(0, 2)];
        assert_eq!(decide(&joined, true), [Rank(1), Rank(0)]);
    }

    #[test]
    fn idle_processes_beside_a_group_are_no_ranks() {
        let all = [Seen::default(), Seen::default().in_group(0, 2)];
        assert_eq!(decide(&all, true), [trial(Work::Operators, false), Rank(0)]);
    }

    #[test]
    fn workers_without_a_group_are_known_by_their_work() {
        let all = [root(), child(0).working(), child(0), child(0).working()];
        assert_eq!(decide(&all, true), [ASIDE, Guess(0), TRIED, Guess(1)]);
        assert_eq!(decide(&all, false), [ASIDE, Helper, TRIED, Helper]);
    }

    #[test]
    fn the_children_of_a_worker_are_not_tried() {
        let awake = Seen {
            is_asleep: false,
            ..root()
        };
        assert_eq!(
            decide(&[awake, child(0)], true),
            [Guess(0), trial(Work::Operators, false)]
        );
        let all = [root().working(), child(0), child(1)];
        assert_eq!(decide(&all, true), [Guess(0), Helper, Helper]);
    }

    #[test]
    fn the_group_overrules_the_environment_unless_it_is_of_one() {
        let all = [
            root().with_hint(5).in_group(1, 2),
            root().with_hint(6).in_group(0, 1),
        ];
        assert_eq!(decide(&all, true), [Rank(1), Rank(6)]);
    }

    #[test]
    fn a_servers_workers_are_its_ranks_before_any_request_has_come() {
        let engine = Seen::default().titled("VLLM::EngineCore");
        assert_eq!(decide(&[engine.in_group(0, 1)], true), [Guess(0)]);
        let worker = child(0).titled("VLLM::Worker");
        let alone = [engine, worker.in_group(0, 1)];
        assert_eq!(decide(&alone, true), [Helper, Guess(0)]);
        let fork = child(1).titled("VLLM::Worker").in_group(1, 2);
        let two = [engine, worker.in_group(1, 2), worker.in_group(0, 2), fork];
        assert_eq!(decide(&two, true), [Helper, Rank(1), Rank(0), Helper]);
    }

    #[test]
    fn a_busy_script_leaves_rank_0_to_the_server_that_it_started() {
        let script = Seen {
            is_asleep: false,
            ..root()
        };
        let all = [script, child(0).titled("sglang::scheduler").in_group(0, 1)];
        assert_eq!(
            decide(&all, true),
            [trial(Work::StepsOrKernels, true), Guess(0)]
        );
    }

    #[test]
    fn replicas_follow_one_another_unless_they_share_a_group() {
        let scheduler = |replica: u32, rank, size| {
            let title = format!("sglang::scheduler_DP{replica}_TP{rank}");
            Seen::default().titled(&title).in_group(rank, size)
        };
        let apart = [(1, 1), (0, 0), (1, 0), (0, 1)].map(|it| scheduler(it.0, it.1, 2));
        assert_eq!(decide(&apart, true), [3, 0, 2, 1].map(Rank));
        let shared = [(0, 0), (1, 1)].map(|it| scheduler(it.0, it.1, 2));
        assert_eq!(decide(&shared, true), [0, 1].map(Rank));
        let single = [1, 0].map(|it| scheduler(it, 0, 1));
        assert_eq!(decide(&single, true), [1, 0].map(Guess));

        let engine = |replica| Seen::default().titled(&format!("VLLM::EngineCore_DP{replica}"));
        let worker = |elder| child(elder).titled("VLLM::Worker_TP1").in_group(1, 2);
        let all = [engine(1), worker(0), engine(0), worker(2)];
        assert_eq!(decide(&all, true), [Helper, Rank(3), Helper, Rank(1)]);
    }

    #[test]
    fn no_two_processes_ever_share_a_number() {
        let mut chance = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut all = Vec::new();
            for at in 0..chance.usize(1..8) {
                let mut rank = || chance.bool().then(|| chance.u32(..4));
                let (group, hint, number) = (rank(), rank(), rank());
                all.push(Seen {
                    elder: (at > 0 && chance.bool()).then(|| chance.usize(..at)),
                    group: group.map(|rank| Group {
                        rank,
                        size: chance.bool().then_some(4),
                    }),
                    work: [Work::Little, Work::Operators, Work::StepsOrKernels][chance.usize(..3)],
                    hint,
                    number,
                    ..Seen::default()
                });
            }
            let statuses = decide(&all, true);
            let mut numbers: Vec<_> = statuses.iter().filter_map(|it| it.number()).collect();
            numbers.sort_unstable();
            assert!(numbers.is_sorted_by(|a, b| a < b), "{all:?}");
            for (it, status) in all.iter().zip(statuses) {
                let is_left_out = matches!(status, Helper | Trial { .. });
                assert!(it.work < Work::StepsOrKernels || !is_left_out, "{all:?}");
            }
        }
    }
}
