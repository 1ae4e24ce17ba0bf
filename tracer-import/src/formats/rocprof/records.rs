//! The parts of rocprofv3's JSON that are read. Times are nanoseconds since the host booted.

use serde::Deserialize;

/// Releases differ in their members, so each is optional.
macro_rules! lenient {
    ($($item:item)*) => {
        $(#[derive(Default, Deserialize)] #[serde(default)] $item)*
    };
}

lenient! {
    pub struct Metadata {
        pub pid: u32,
        pub node: Node,
        pub command: Vec<String>,
    }

    pub struct Node {
        pub hostname: Option<String>,
    }

    pub struct Handle {
        pub handle: u64,
    }

    pub struct Agent {
        pub id: Handle,
        pub r#type: u32,
        pub logical_node_id: i64,
        pub name: String,
        pub product_name: String,
        pub cu_count: Option<u32>,
    }

    /// The names of one kind of record's operations.
    pub struct Kind {
        pub operations: Vec<String>,
    }

    /// The text of the range with this correlation id.
    pub struct Marker {
        pub key: i64,
        pub value: String,
    }

    pub struct Symbol {
        pub kernel_id: u64,
        pub kernel_name: String,
        pub formatted_kernel_name: String,
    }

    /// Any of `buffer_records`.
    pub struct Record {
        pub kind: usize,
        pub operation: usize,
        pub thread_id: i64,
        pub correlation_id: Correlation,
        pub start_timestamp: u64,
        pub end_timestamp: u64,
        pub stream_id: Handle,
        pub dispatch_info: Dispatch,
        pub src_agent_id: Handle,
        pub dst_agent_id: Handle,
        pub bytes: Option<u64>,
    }

    pub struct Correlation {
        pub internal: i64,
    }

    pub struct Dispatch {
        pub agent_id: Handle,
        pub queue_id: Handle,
        pub kernel_id: u64,
        pub group_segment_size: Option<u32>,
        /// In threads, not in blocks.
        pub grid_size: Size,
        pub workgroup_size: Size,
    }

    pub struct Size {
        pub x: u32,
        pub y: u32,
        pub z: u32,
    }
}
