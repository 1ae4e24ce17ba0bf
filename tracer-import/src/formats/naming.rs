//! What the names of spans, calls and copies tell, in any format.

use tracer_store::event::{BACKWARD, CallClass, SpanKind, TransferKind};
use tracer_store::rows::Label;

/// The ranges that PyTorch itself opens. Older files do not tell them from operators.
const ANNOTATIONS: [&str; 6] = [
    "Optimizer.",
    "enumerate(DataLoader)",
    "DistributedDataParallel.",
    "DataParallel.",
    "nccl:",
    "gloo:",
];

pub fn step_number(name: &str) -> Option<u32> {
    name.strip_prefix("ProfilerStep#")?.parse().ok()
}

/// The kind of a span that PyTorch recorded as an operator.
pub fn operator_kind(name: &str) -> SpanKind {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    // Ascend's library functions are named like autograd's nodes.
    let is_node = stem.ends_with("Backward") && !name.starts_with("aclnn");
    if is_node
        || name == BACKWARD
        || name.starts_with("autograd::engine::")
        || name.starts_with("torch::autograd::")
    {
        SpanKind::Autograd
    } else if ANNOTATIONS.iter().any(|prefix| name.starts_with(prefix)) {
        SpanKind::Annotation
    } else {
        SpanKind::Op
    }
}

/// For CUDA, HIP, AscendCL, SYCL and MTIA alike.
pub fn call_class(name: &str) -> CallClass {
    let has = |word| name.contains(word);
    if has("GraphLaunch") {
        CallClass::GraphLaunch
    } else if has("HostFunc") || has("LaunchCallback") || name.starts_with("cudaGraph") {
        CallClass::Other
    } else if has("Launch") || has("@launch") || has("runFunction") {
        CallClass::Launch
    } else if has("Memcpy") {
        CallClass::Copy
    } else if has("Memset") {
        CallClass::Memset
    } else if has("Synchronize") {
        CallClass::Sync
    } else {
        CallClass::Other
    }
}

/// The direction in a name such as `Memcpy HtoD (Pageable -> Device)` or `MemcpyH2D`.
pub fn copy_kind(name: &str) -> TransferKind {
    if name.starts_with("Memset") {
        return TransferKind::Memset;
    }
    let direction = name.strip_prefix("Memcpy").unwrap_or("").trim_start();
    // A CUDA array lies on the device.
    let direction = direction.get(..4).filter(|it| it.contains("to"));
    let direction = direction.map(|it| it.replace('A', "D"));
    let short = || Some(name.strip_prefix("Memcpy")?.get(..3)?.replace('2', "to"));
    let kind = direction.or_else(short);
    kind.and_then(|it| TransferKind::from_text(&it))
        .unwrap_or(TransferKind::Other)
}

/// Whether a copy's description calls its host memory pageable, or pinned.
pub fn is_pageable(description: &str) -> Option<bool> {
    let has = |words: [&str; 2]| words.iter().any(|word| description.contains(word));
    if has(["Pageable", "pageable"]) {
        Some(true)
    } else {
        has(["Pinned", "pinned"]).then_some(false)
    }
}
