//! The report's tables of layers, lines, slow steps, compilations and live memory.

use tracer_query::text::{count, duration, percent};
use tracer_store::Source;
use tracer_store::sites::label;

use super::table::{Cell, Table};
use crate::facts::Report;
use crate::facts::code::{Compiled, LayerFamily, LiveMemory, SlowStep};

fn path(text: Option<&String>) -> Cell {
    text.cloned().map_or(Cell::Unknown, Cell::Path)
}

impl Report {
    fn source_caveats(&self) -> Vec<String> {
        let whose = match self.device {
            Some(_) => format!("the {}'s time", self.unit()),
            None => "the ops' time".to_owned(),
        };
        let lacking = self
            .code
            .sourced_share
            .map(|it| 1.0 - it)
            .filter(|&it| it >= 0.005);
        Vec::from_iter(
            lacking.map(|it| format!("Of {whose}, {} has no layer and no line.", percent(it))),
        )
    }

    pub(crate) fn layer_table(&self) -> Table {
        let title = match self.device {
            Some(_) => "Layers, by device time",
            None => "Layers, by host time",
        };
        let about = "Self time leaves out the layers inside. * stands for each repeat.";
        let is_unlinked = self.is_training()
            && self
                .code
                .layers
                .rows
                .iter()
                .all(|it| it.backward_ns.is_none());
        let unlinked = is_unlinked
            .then(|| "This trace does not lead from the backward pass to its layers.".to_owned());
        let name = |it: &LayerFamily| match (label(&it.model, &it.layer), it.repeats) {
            (name, 1) => name,
            (name, repeats) => format!("{name} (×{repeats})"),
        };
        Table::of(title, about, &self.code.layers.rows)
            .column("Layer", |it| Cell::Text(name(it)))
            .column("Class", |it| Cell::Text(it.class.clone()))
            .page_column("Model", |it| Cell::Text(it.model.clone()))
            .column("Calls", |it| Cell::count(it.calls))
            .column("Forward", |it| Cell::time(it.forward_ns))
            .column("Backward", |it| Cell::time(it.backward_ns))
            .column("Self", |it| Cell::time(it.self_ns))
            .page_column("Costliest line", |it| path(it.source_line.as_ref()))
            .noting(self.source_caveats())
            .noting(unlinked)
            .leaving_out(self.code.layers.left_out)
    }

    pub(crate) fn source_line_table(&self) -> Table {
        let about = "A line's time includes the backward pass of its ops. CPU time is sampled.";
        Table::of("Source lines", about, &self.source_lines.rows)
            .column("Line", |it| Cell::Path(it.source_line.clone()))
            .column("Module", |it| path(it.module.as_ref()))
            .column("Host", |it| Cell::time(it.host_ns))
            .column("CPU", |it| Cell::time(it.cpu_ns))
            .column("GPU", |it| Cell::time(it.gpu_ns))
            .noting(self.source_caveats())
            .noting(self.source_notes(Source::Stacks))
            .leaving_out(self.source_lines.left_out)
    }

    pub(crate) fn slow_step_table(&self) -> Table {
        let step = |it: &SlowStep| match self.rank_count() {
            ..=1 => format!("step {}", it.step),
            _ => format!("rank {}, step {}", it.rank, it.step),
        };
        let cause = |it: &SlowStep| match it.label.as_ref().filter(|label| **label != it.cause) {
            Some(label) => format!("{label}: {}", it.cause),
            None => it.cause.clone(),
        };
        let about = "The cause is the part of the step that grew most, and the line is where.";
        Table::of("Slow steps", about, &self.code.slow_steps.rows)
            .column("Step", |it| Cell::Text(step(it)))
            .column("Phase", |it| Cell::words(it.phase.as_ref()))
            .column("Time", |it| Cell::time(it.dur_ns))
            .page_column("Usual", |it| Cell::time(it.usual_ns))
            .column("Cause", |it| Cell::Text(cause(it)))
            .page_column("Layer", |it| Cell::words(it.layer.as_ref()))
            .column("Line", |it| path(it.source_line.as_ref()))
            .leaving_out(self.code.slow_steps.left_out)
    }

    /// The usual step, and those that are kept out of it.
    pub(crate) fn usual_step(&self) -> Option<String> {
        let slowest = self.code.slow_steps.rows.first()?;
        let (usual, one) = (
            duration(slowest.usual_ns as f64),
            slowest.phase.as_deref().unwrap_or("one"),
        );
        let kinds = self.code.step_labels.iter().map(|it| {
            let label = it.label.as_deref().unwrap_or("slow").replace('_', "-");
            format!(
                "{} {label} (+{})",
                count(it.steps),
                duration(it.excess_ns as f64)
            )
        });
        Some(format!(
            "a usual {one} takes {usual}; apart from those: {}",
            Vec::from_iter(kinds).join(", ")
        ))
    }

    pub(crate) fn compilation_table(&self) -> Table {
        let parts = |it: &Compiled| {
            let frame = it
                .function
                .as_deref()
                .unwrap_or("unknown")
                .replace("torch_dynamo_resume_in_", "the rest of ");
            match frame.strip_suffix(')').and_then(|it| it.split_once(" (")) {
                Some((name, line)) => (name.to_owned(), Some(line.to_owned())),
                None => (frame, None),
            }
        };
        Table::of(
            "Compilations",
            "By torch.compile, during the trace.",
            &self.code.compilations,
        )
        .column("Function", |it| Cell::Text(parts(it).0))
        .column("Defined at", |it| path(parts(it).1.as_ref()))
        .column("Count", |it| Cell::count(it.count))
        .column("Total", |it| Cell::time(it.total_ns))
        .page_column("Called at", |it| path(it.source_line.as_ref()))
        .whole()
    }

    pub(crate) fn graph_break_table(&self) -> Table {
        Table::of(
            "Graph breaks",
            "Where torch.compile goes back to Python.",
            &self.code.graph_breaks,
        )
        .column("Line", |it| Cell::Path(it.source_line.clone()))
        .column("Function", |it| Cell::Text(it.function.clone()))
        .whole()
    }

    pub(crate) fn live_memory_table(&self) -> Table {
        let line = |it: &LiveMemory| {
            it.source_line
                .clone()
                .unwrap_or("(earlier, or unknown)".into())
        };
        Table::of(
            "Alive at the peak",
            "By the line that allocated it.",
            &self.code.live_memory.rows,
        )
        .column("Line", |it| Cell::Path(line(it)))
        .column("Layer", |it| Cell::words(it.layer.as_ref()))
        .column("Memory", |it| Cell::Text(self.place(it.rank, it.device)))
        .column("Bytes", |it| Cell::bytes(it.peak_bytes))
        .page_column("At the end", |it| Cell::bytes(it.end_bytes))
        .leaving_out(self.code.live_memory.left_out)
    }
}
