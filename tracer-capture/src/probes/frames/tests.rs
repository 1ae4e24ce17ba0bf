use tracer_common::probe::Tag;

use super::*;

const MM: u32 = 0;
const SUM: u32 = 1;
const RUNTIME: u32 = 2;
const DRIVER: u32 = 3;
const OTHER: u32 = 4;
const GC: u32 = 5;

/// Writes events down as `+name`, `-name` with any odd ending, `name()` and `!reason`.
#[derive(Default)]
struct Log {
    names: Names,
    open: FxHashMap<SpanToken, NameId>,
    lines: Vec<String>,
}

impl Sink for Log {
    fn names(&mut self) -> &mut Names {
        &mut self.names
    }

    fn event(&mut self, event: HostEvent) {
        self.lines.push(match event {
            HostEvent::Open { token, name, .. } => {
                self.open.insert(token, name);
                format!("+{}", self.names.get(name))
            }
            HostEvent::Close { token, ending, .. } => {
                let name = self.names.get(self.open.remove(&token).unwrap());
                format!("-{name}:{ending:?}").replace(":Returned", "")
            }
            HostEvent::Call { name, .. } => format!("{}()", self.names.get(name)),
        });
    }

    fn stall(&mut self, stall: Stall) {
        self.lines.push(format!("{:?}", stall.cause));
    }

    fn lost(&mut self, loss: Loss) {
        self.lines.push(format!("!{}", loss.describe().reason));
    }
}

fn replay(hits: &[(Action, u32, u64, &str)]) -> (String, Frames) {
    let (mut frames, mut log) = (Frames::default(), Log::default());
    for name in ["mm", "sum"] {
        let (kind, name) = (SpanKind::Op, log.names.intern(name));
        frames.add_function(Role::Span { kind, name });
    }
    for (name, is_driver) in [("runtime", false), ("driver", true)] {
        let (class, name) = (CallClass::Launch, log.names.intern(name));
        frames.add_function(Role::Call {
            class,
            is_driver,
            name,
        });
    }
    frames.add_function(Role::Other);
    let (cause, detail) = (system::StallCause::Gc, None);
    frames.add_function(Role::Stall { cause, detail });
    for &(action, function, address, name) in hits {
        let hit = Hit {
            time_ns: 0,
            address,
            dropped: 0,
            tid: 1,
            tag: Tag::new(action, function),
        };
        frames.feed(&hit, 0, name.as_bytes(), &mut log);
    }
    (log.lines.join(" "), frames)
}

use Action::{Catch, Enter, EnterBoxedFirst, Exit, RangeEnded, RangeOpened};

#[test]
fn a_second_exit_site_does_not_close_the_recursive_caller() {
    let inner = [
        (Enter, SUM, 900, ""),
        (Enter, SUM, 700, ""),
        (Exit, SUM, 650, ""),
        (Exit, SUM, 660, ""),
    ];
    assert_eq!(replay(&inner).0, "+sum +sum -sum");
    assert_eq!(
        replay(&[&inner[..], &[(Exit, SUM, 850, "")]].concat()).0,
        "+sum +sum -sum -sum"
    );
}

#[test]
fn a_catch_closes_only_what_it_unwound_though_the_next_op_runs_deeper() {
    let hits = [
        (Enter, SUM, 900, ""),
        (Enter, MM, 700, ""),
        (Catch, OTHER, 700, ""),
        (Enter, MM, 500, ""),
    ];
    assert_eq!(replay(&hits).0, "+sum +mm -mm:Unwound +mm");
}

#[test]
fn a_lost_exit_is_flagged_and_a_lost_entry_ignored() {
    let hits = [
        (Exit, MM, 850, ""),
        (Enter, SUM, 900, ""),
        (Enter, MM, 700, ""),
        (Exit, SUM, 850, ""),
    ];
    assert_eq!(replay(&hits).0, "+sum +mm -mm:Lost -sum");
}

#[test]
fn a_skipped_boxed_op_takes_its_own_exit() {
    let hits = [
        (EnterBoxedFirst, OTHER, 900, "my::op\0"),
        (EnterBoxedFirst, OTHER, 700, "aten::view\0"),
        (Exit, OTHER, 650, ""),
        (EnterBoxedFirst, OTHER, 700, ""),
        (Exit, OTHER, 650, ""),
    ];
    assert_eq!(replay(&hits).0, "+my::op !unreadable name");
}

#[test]
fn ranges_end_in_any_order_and_once() {
    let hits = [
        (RangeOpened, OTHER, 0x1000, "a\0"),
        (RangeOpened, OTHER, 0x2000, "b\0"),
        (RangeEnded, OTHER, 0x1010, ""),
        (RangeEnded, OTHER, 0x1010, ""),
        (RangeEnded, OTHER, 0x2010, ""),
    ];
    assert_eq!(replay(&hits).0, "+a +b -a -b");
}

#[test]
fn a_launch_through_both_libraries_counts_once() {
    let hits = [
        (Enter, RUNTIME, 900, ""),
        (Enter, DRIVER, 800, ""),
        (Enter, DRIVER, 800, ""),
    ];
    assert_eq!(replay(&hits).0, "runtime() driver()");
}

#[test]
fn the_runtime_probe_is_kept_while_any_launch_misses_the_driver() {
    let nested = [(Enter, RUNTIME, 900, ""), (Enter, DRIVER, 800, "")];
    assert!(replay(&nested.repeat(40)).1.driver_sees_launches());
    let mixed = [&nested[..], &[(Enter, RUNTIME, 900, "")]].concat();
    assert!(!replay(&mixed.repeat(40)).1.driver_sees_launches());
}

#[test]
fn a_gap_loses_what_was_open_so_that_a_later_exit_cannot_end_it() {
    let (mut frames, mut log) = (Frames::default(), Log::default());
    let (kind, name) = (SpanKind::Op, log.names.intern("mm"));
    frames.add_function(Role::Span { kind, name });
    let hit = |action, address| Hit {
        time_ns: 0,
        address,
        dropped: 0,
        tid: 1,
        tag: Tag::new(action, MM),
    };
    frames.feed(&hit(RangeOpened, 0x1000), 0, b"a\0", &mut log);
    frames.feed(&hit(Enter, 900), 0, b"", &mut log);
    frames.abandon(0, &mut log);
    frames.feed(&hit(Exit, 850), 0, b"", &mut log);
    assert_eq!(log.lines.join(" "), "+a +mm -mm:Lost -a:Lost");
}

#[test]
fn a_stall_makes_no_span_and_one_without_an_end_is_counted() {
    let hits = [
        (Enter, SUM, 900, ""),
        (Enter, GC, 700, ""),
        (Exit, GC, 700, ""),
        (Enter, GC, 700, ""),
        (Exit, SUM, 850, ""),
    ];
    assert_eq!(replay(&hits).0, "+sum Gc !stall end not seen -sum");
}
