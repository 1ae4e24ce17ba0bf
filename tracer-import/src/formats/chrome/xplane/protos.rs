//! The small messages of an XPlane. Names and field numbers are those of TSL's `xplane.proto`.
//! Texts are read as bytes, since kernels' names are not always UTF-8.

use prost::Message;

#[derive(Message)]
pub struct XEvent {
    #[prost(int64, tag = "1")]
    pub metadata_id: i64,
    #[prost(int64, tag = "2")]
    pub offset_ps: i64,
    #[prost(int64, tag = "3")]
    pub duration_ps: i64,
    #[prost(message, repeated, tag = "4")]
    pub stats: Vec<XStat>,
    /// Set in place of the offset, if it is a total and no event.
    #[prost(int64, optional, tag = "5")]
    pub num_occurrences: Option<i64>,
}

#[derive(Message)]
pub struct XStat {
    #[prost(int64, tag = "1")]
    pub metadata_id: i64,
    #[prost(uint64, optional, tag = "3")]
    pub uint64_value: Option<u64>,
    #[prost(int64, optional, tag = "4")]
    pub int64_value: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "5")]
    pub str_value: Option<Vec<u8>>,
    /// The id of the stat's metadata whose name is the value.
    #[prost(uint64, optional, tag = "7")]
    pub ref_value: Option<u64>,
}

/// An `XEventMetadata`, or an `XStatMetadata`, which has only a name.
#[derive(Message)]
pub struct Metadata {
    #[prost(bytes = "vec", tag = "2")]
    pub name: Vec<u8>,
    #[prost(bytes = "vec", tag = "4")]
    pub display_name: Vec<u8>,
    #[prost(message, repeated, tag = "5")]
    pub stats: Vec<XStat>,
}

/// An entry of either map of metadata.
#[derive(Message)]
pub struct Entry {
    #[prost(int64, tag = "1")]
    pub key: i64,
    #[prost(message, required, tag = "2")]
    pub value: Metadata,
}
