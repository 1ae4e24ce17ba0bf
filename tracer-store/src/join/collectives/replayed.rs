//! The collectives of an import, in which all spans come before the first kernel.

use rustc_hash::FxHashMap;

use super::{Witnesses, of_kernel};
use crate::collectives::{Backend, CollectiveRow, Detail, Operation, element_bytes};
use crate::event::Kernel;
use crate::rows::{Attribution, Inputs, OpRow, Serial, Sink};

#[derive(Default)]
pub struct Replayed {
    /// Of the spans that are a collective's, or inside one.
    details: FxHashMap<Serial, Detail>,
    of_spans: Vec<CollectiveRow>,
    witnesses: Witnesses,
}

impl Replayed {
    /// `named` is what the span's own name tells.
    #[inline]
    pub fn span(&mut self, op: &OpRow, named: Option<(Backend, Operation)>, is_inside: bool) {
        let Some((backend, operation)) = named else {
            let outer = op.parent.filter(|_| is_inside);
            if let Some(&detail) = outer.and_then(|it| self.details.get(&it)) {
                self.details.insert(op.serial, detail);
            }
            return;
        };
        // The input is the larger buffer, unless the operation gathers.
        let is_sized = backend != Backend::C10d
            && !matches!(operation, Operation::AllGather | Operation::Gather);
        let detail = Detail {
            bytes: (op.inputs.as_deref().filter(|_| is_sized)).and_then(bytes_of_first),
            ..operation.into()
        };
        self.details.insert(op.serial, detail);
        self.witnesses.gloo_ranges |= backend == Backend::Gloo;
        let row = CollectiveRow {
            status: op.status,
            step: op.step,
            dur_ns: op.dur_ns,
            op: Some(op.serial),
            ..CollectiveRow::on_host(backend, detail, op.tid, op.start_ns)
        };
        if !self.witnesses.supersede(&row) {
            self.of_spans.push(row);
        }
    }

    /// `given` is what the file says of the kernel itself.
    pub fn kernel(
        &mut self,
        kernel: &Kernel,
        (backend, operation): (Backend, Operation),
        given: Option<Detail>,
        by: Attribution,
    ) -> CollectiveRow {
        self.witnesses.device = true;
        let detail = given.or_else(|| self.details.get(&by.op?).copied());
        of_kernel(
            backend,
            detail.unwrap_or(operation.into()),
            &kernel.execution,
            by,
        )
    }

    pub fn finish(self, sink: &mut impl Sink) {
        let rows = self.of_spans.into_iter();
        (rows.filter(|it| !self.witnesses.supersede(it))).for_each(|it| sink.collective(it));
    }
}

fn bytes_of_first(inputs: &Inputs) -> Option<u64> {
    let shapes: Vec<Vec<u64>> = serde_json::from_str(inputs.shapes.as_ref()?).ok()?;
    let dtypes: Vec<String> = serde_json::from_str(inputs.dtypes.as_ref()?).ok()?;
    let element = element_bytes(dtypes.first()?)?;
    (shapes.first()?.iter()).try_fold(element, |bytes, &size| bytes.checked_mul(size))
}
