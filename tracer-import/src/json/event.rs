//! The members of a trace event that some format gives a meaning.

use super::scanner::{Scanned, Scanner};
use super::value::Value;

#[derive(Default)]
pub struct Event<'a> {
    pub ph: Value<'a>,
    pub cat: Value<'a>,
    pub name: Value<'a>,
    pub pid: Value<'a>,
    pub tid: Value<'a>,
    pub ts: Value<'a>,
    pub dur: Value<'a>,
    pub args: Args<'a>,
}

macro_rules! args {
    ($($field:ident: $keys:pat,)*) => {
        #[derive(Default)]
        pub struct Args<'a> {
            $(pub $field: Value<'a>,)*
        }

        impl<'a> Args<'a> {
            #[inline(always)]
            pub fn set(&mut self, key: &[u8], value: Value<'a>) {
                match key {
                    $($keys => self.$field = value,)*
                    _ => {}
                }
            }
        }
    };
}

args! {
    name: b"name",
    // PyTorch
    external_id: b"External id" | b"external id",
    correlation: b"correlation",
    sequence: b"Sequence number",
    forward_thread: b"Fwd thread id",
    device: b"device",
    stream: b"stream",
    graph: b"graph id" | b"cuda_graph_id",
    grid: b"grid",
    block: b"block",
    registers: b"registers per thread",
    shared_memory: b"shared memory",
    bytes: b"bytes" | b"Bytes",
    dims: b"Input Dims" | b"Input dims",
    types: b"Input type",
    concrete: b"Concrete Inputs",
    address: b"Addr",
    device_type: b"Device Type",
    device_id: b"Device Id",
    allocated: b"Total Allocated",
    reserved: b"Total Reserved",
    collective: b"Collective name",
    elements_in: b"In msg nelems",
    elements_out: b"Out msg nelems",
    dtype: b"dtype",
    group_size: b"Group size",
    group_name: b"Process Group Name",
    // Ascend
    connection_id: b"connection_id",
    task_type: b"Task Type",
    data_type: b"data_type",
    count: b"count",
    // XLA
    correlation_id: b"correlation_id",
    kernel_details: b"kernel_details",
    memcpy_details: b"memcpy_details",
    memset_details: b"memset_details",
    step_num: b"step_num",
    hlo_category: b"hlo_category",
    // systrace
    step: b"step",
    inferred_op: b"inferred op",
    flops: b"flops",
    site: b"site",
    forward: b"forward op",
    in_backward: b"in backward",
    origin: b"origin",
    status: b"status",
    duration: b"duration",
}

impl<'a> Event<'a> {
    /// Reads the object that `scanner` stands on.
    #[inline]
    pub(super) fn scan(&mut self, scanner: &mut Scanner<'a>) -> Scanned<()> {
        scanner.at += 1;
        while let Some(key) = scanner.key()? {
            if key == b"args" && scanner.peek()? == b'{' {
                scanner.at += 1;
                while let Some(key) = scanner.key()? {
                    self.args.set(key, scanner.value()?);
                }
                continue;
            }
            let value = scanner.value()?;
            match key {
                b"ph" => self.ph = value,
                b"cat" => self.cat = value,
                b"name" => self.name = value,
                b"pid" => self.pid = value,
                b"tid" => self.tid = value,
                b"ts" => self.ts = value,
                b"dur" => self.dur = value,
                _ => {}
            }
        }
        Ok(())
    }
}
