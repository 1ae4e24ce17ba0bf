//! The collectives of an import, in which all spans come before the first kernel.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_store::collectives::{Backend, Detail, Operation, element_bytes};
use tracer_store::event::Kernel;
use tracer_store::rows::{Attribution, CollectiveRow, Inputs, OpRow, Serial, Sink};

use crate::collectives::{Witnesses, of_kernel};

type ByStart = BTreeMap<(i64, Option<u32>), Vec<CollectiveRow>>;

pub struct Replayed {
    /// By start and stream, if the recording lists its collectives. Spans and kernels then only
    /// replace the links that they have.
    listed: Option<ByStart>,
    /// Of the spans that are a collective's, or inside one.
    details: FxHashMap<Serial, Detail>,
    of_spans: Vec<CollectiveRow>,
    witnesses: Witnesses,
}

impl Replayed {
    pub fn new(listed: Option<Vec<CollectiveRow>>) -> Self {
        let by_start = |rows: Vec<CollectiveRow>| {
            let mut all = ByStart::new();
            for row in rows {
                all.entry((row.start_ns, row.stream)).or_default().push(row);
            }
            all
        };
        Self {
            listed: listed.map(by_start),
            details: FxHashMap::default(),
            of_spans: Vec::new(),
            witnesses: Witnesses::default(),
        }
    }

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
        sink: &mut impl Sink,
    ) {
        self.witnesses.device = true;
        let detail = given.or_else(|| self.details.get(&by.op?).copied());
        let detail = detail.unwrap_or(operation.into());
        self.write(of_kernel(backend, detail, &kernel.execution, by), sink);
    }

    pub fn finish(mut self, sink: &mut impl Sink) {
        for row in std::mem::take(&mut self.of_spans) {
            if !self.witnesses.supersede(&row) {
                self.write(row, sink);
            }
        }
        let rest = self.listed.into_iter().flat_map(BTreeMap::into_values);
        let (call, op) = (None, None);
        rest.flatten()
            .for_each(|row| sink.collective(CollectiveRow { call, op, ..row }));
    }

    fn write(&mut self, row: CollectiveRow, sink: &mut impl Sink) {
        let Some(listed) = &mut self.listed else {
            return sink.collective(row);
        };
        for it in listed
            .remove(&(row.start_ns, row.stream))
            .unwrap_or_default()
        {
            let (call, op) = (it.call.and(row.call), it.op.and(row.op));
            sink.collective(CollectiveRow { call, op, ..it });
        }
    }
}

fn bytes_of_first(inputs: &Inputs) -> Option<u64> {
    let shapes: Vec<Vec<u64>> = serde_json::from_str(inputs.shapes.as_ref()?).ok()?;
    let dtypes: Vec<String> = serde_json::from_str(inputs.dtypes.as_ref()?).ok()?;
    let element = element_bytes(dtypes.first()?)?;
    (shapes.first()?.iter()).try_fold(element, |bytes, &size| bytes.checked_mul(size))
}
