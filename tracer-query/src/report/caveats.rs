//! What a trace lacks, in sentences that go beside the figures that it affects.

use tracer_store::losses::{self, Doubt};

use super::model::{Loss, Report};
use crate::summary::units::count;

impl Loss {
    fn kind(&self) -> losses::Loss {
        losses::Loss::from_stored(&self.source, &self.reason)
    }

    fn is_unlinked(&self) -> bool {
        self.kind().doubts(Doubt::Links)
    }

    fn hides_work(&self) -> bool {
        self.kind().doubts(Doubt::DeviceTime)
    }

    pub(super) fn is_open_ended(&self) -> bool {
        self.kind().is_open_ended()
    }

    /// Why no time of the device can be believed, and what to do, if this loss has that effect.
    pub(super) fn voids_verdict(&self) -> Option<(&'static str, &'static str)> {
        let kind = self.kind();
        kind.doubts(Doubt::Verdict).then(|| match kind {
            losses::Loss::Untimed => (
                "CUPTI's range profiler replays kernels, and does not time them",
                "Record again without profiler_metrics.",
            ),
            losses::Loss::Mixed => (
                "the file mixes several processes, and does not say whose kernels are whose",
                "Report on the folder of the files that it was merged from.",
            ),
            _ => (kind.describe().reason, "Record again."),
        })
    }
}

impl Report {
    pub(super) fn tool(&self) -> &str {
        let first = self.processes.rows.first();
        first
            .and_then(|it| it.tool.as_deref())
            .unwrap_or("systrace")
    }

    /// How many kernels, copies and memsets were recorded.
    pub(super) fn pieces_of_work(&self) -> i64 {
        let kernels: i64 = self.categories.iter().map(|it| it.calls).sum();
        kernels + self.copies.iter().map(|it| it.copies).sum::<i64>()
    }

    /// How many more there may have been.
    pub(super) fn lost_work(&self) -> i64 {
        let losses = self.losses.rows.iter().filter(|loss| loss.hides_work());
        losses.map(|loss| loss.count).sum()
    }

    /// For busy and idle time, and the kernels' totals.
    pub(super) fn device_caveats(&self) -> Vec<String> {
        let mut notes = self.source_notes("cupti");
        notes.extend(self.listed_losses(Loss::hides_work).map(|losses| {
            format!("Busy times are lower bounds, as work may be missing: {losses}.")
        }));
        let graphs = self.listed_losses(|it| it.kind() == losses::Loss::WholeGraph);
        notes.extend(graphs.map(|_| {
            "Each launch of a graph is one kernel here, so its gaps and its communication count as \
             compute. nsys profile --cuda-graph-trace=node records the kernels inside."
                .to_owned()
        }));
        notes
    }

    /// For whatever ties device work to the host.
    pub(super) fn link_caveats(&self) -> Vec<String> {
        let unlinked = self.losses.rows.iter().filter(|loss| loss.is_unlinked());
        let unlinked: i64 = unlinked.map(|loss| loss.count).sum();
        let note = format!(
            "{} of {} kernels and copies have no recorded launch, so they count for no op and no \
             launch figure.",
            count(unlinked),
            count(self.pieces_of_work().max(unlinked))
        );
        Vec::from_iter((unlinked > 0).then_some(note))
    }

    /// For the host's time and the ops' totals.
    pub(super) fn host_caveats(&self) -> Vec<String> {
        let mut notes = self.source_notes("ops");
        if self.device.is_some() {
            notes.extend(self.source_notes("cuda_calls"));
        }
        let losses = self.listed_losses(|loss| loss.kind().doubts(Doubt::HostTime));
        notes.extend(losses.map(|losses| format!("Events were lost or repaired: {losses}.")));
        if let Some(steps) = &self.steps
            && (1..steps.steps).contains(&steps.probed)
        {
            notes.push(format!(
                "Ops were recorded in {} of {} steps: their calls and host times cover only those.",
                count(steps.probed),
                count(steps.steps)
            ));
        }
        notes
    }

    pub(super) fn source_notes(&self, source: &str) -> Vec<String> {
        let subject = match source {
            "ops" => "Ops",
            "cuda_calls" => "CUDA calls",
            "cupti" => "Kernels and copies",
            // The notes of the system's sources name their own subject.
            _ => {
                let rows = self.sources.rows.iter().filter(|row| row.source == source);
                let notes = rows.filter_map(|row| row.note.as_ref());
                return notes
                    .map(|note| format!("In this trace: {note}."))
                    .collect();
            }
        };
        let rows = self.sources.rows.iter().filter(|row| row.source == source);
        let notes = rows.filter_map(|row| {
            let ranks = match row.ranks < self.rank_count() {
                true => format!(" on {} of {} ranks", row.ranks, self.rank_count()),
                false => String::new(),
            };
            match (row.missing, &row.note) {
                (true, Some(note)) => Some(format!("{subject} are missing{ranks}: {note}.")),
                (true, None) => Some(format!("{subject} are missing{ranks}.")),
                (false, Some(note)) => Some(format!("{subject}{ranks}: {note}.")),
                (false, None) => None,
            }
        });
        notes.collect()
    }

    pub(super) fn rank_count(&self) -> i64 {
        self.ranks.rows.len() as i64 + self.ranks.left_out as i64
    }

    pub(super) fn listed_losses(&self, wanted: impl Fn(&Loss) -> bool) -> Option<String> {
        let losses = self.losses.rows.iter().filter(|loss| wanted(loss));
        let losses = losses.map(|loss| format!("{} {}", count(loss.count), loss.reason));
        Some(losses.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    }
}
