//! What a trace lacks, in sentences that go beside the figures that it affects.

use tracer_query::text::count;
use tracer_store::Source;
use tracer_store::losses::{Doubt, Loss};

use super::{LossCount, Report, SourceStatus};

impl LossCount {
    fn kind(&self) -> Loss {
        Loss::from_stored(&self.source, &self.reason)
    }

    fn is_unlinked(&self) -> bool {
        self.kind().doubts(Doubt::Links)
    }

    fn hides_work(&self) -> bool {
        self.kind().doubts(Doubt::DeviceTime)
    }

    pub(crate) fn is_open_ended(&self) -> bool {
        self.kind().is_open_ended()
    }

    /// Why no time of the device can be believed, and what to do, if this loss has that effect.
    pub(crate) fn voids_verdict(&self) -> Option<(&'static str, &'static str)> {
        let kind = self.kind();
        kind.doubts(Doubt::Verdict).then(|| match kind {
            Loss::Untimed => (
                "CUPTI's range profiler replays kernels, and does not time them",
                "Record again without profiler_metrics.",
            ),
            Loss::Mixed => (
                "the file mixes several processes, and does not say whose kernels are whose",
                "Report on the folder of the files that it was merged from.",
            ),
            _ => (kind.describe().reason, "Record again."),
        })
    }
}

impl Report {
    pub(crate) fn tool(&self) -> &str {
        let first = self.processes.rows.first();
        first
            .and_then(|it| it.tool.as_deref())
            .unwrap_or("systrace")
    }

    /// How many kernels, copies and memsets were recorded.
    pub(crate) fn pieces_of_work(&self) -> i64 {
        let kernels: i64 = self.categories.iter().map(|it| it.calls).sum();
        kernels + self.copies.iter().map(|it| it.copies).sum::<i64>()
    }

    /// How many more there may have been.
    pub(crate) fn lost_work(&self) -> i64 {
        let losses = self.losses.rows.iter().filter(|loss| loss.hides_work());
        losses.map(|loss| loss.count).sum()
    }

    /// For busy and idle time, and the kernels' totals.
    pub(crate) fn device_caveats(&self) -> Vec<String> {
        let mut notes = self.source_notes(Source::Cupti);
        notes.extend(self.listed_losses(LossCount::hides_work).map(|losses| {
            format!("Busy times are lower bounds, as work may be missing: {losses}.")
        }));
        let graphs = self.listed_losses(|it| it.kind() == Loss::WholeGraph);
        notes.extend(graphs.map(|_| {
            "Each launch of a graph is one kernel here, so its gaps and its communication count as \
             compute. nsys profile --cuda-graph-trace=node records the kernels inside."
                .to_owned()
        }));
        notes
    }

    /// For whatever ties device work to the host.
    pub(crate) fn link_caveats(&self) -> Vec<String> {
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
    pub(crate) fn host_caveats(&self) -> Vec<String> {
        let mut notes = self.source_notes(Source::Ops);
        if self.device.is_some() {
            notes.extend(self.source_notes(Source::CudaCalls));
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

    pub(crate) fn statuses(&self, source: Source) -> impl Iterator<Item = &SourceStatus> {
        (self.sources.rows.iter()).filter(move |it| it.source == source.name())
    }

    /// On any rank.
    pub(crate) fn recorded(&self, source: Source) -> bool {
        self.statuses(source).any(|it| !it.missing)
    }

    pub(crate) fn source_notes(&self, source: Source) -> Vec<String> {
        let rows = self.statuses(source);
        let subject = match source {
            Source::Ops => "Ops",
            Source::CudaCalls => "CUDA calls",
            Source::Cupti => "Kernels and copies",
            // The notes of the system's sources name their own subject.
            _ => {
                let notes = rows.filter_map(|row| row.note.as_ref());
                return notes.map(|it| format!("In this trace: {it}.")).collect();
            }
        };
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

    pub(crate) fn rank_count(&self) -> i64 {
        self.ranks.rows.len() as i64 + self.ranks.left_out as i64
    }

    pub(crate) fn listed_losses(&self, wanted: impl Fn(&LossCount) -> bool) -> Option<String> {
        let losses = self.losses.rows.iter().filter(|loss| wanted(loss));
        let losses = losses.map(|loss| format!("{} {}", count(loss.count), loss.reason));
        Some(losses.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
    }
}
