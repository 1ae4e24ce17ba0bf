//! How Nsight Systems spells calls, and how PyTorch spells its NVTX ranges.

use tracer_store::event::SpanKind;

use crate::formats::naming;

/// Without the version in `cudaLaunchKernel_v7000`. The driver's `_v2` is part of its name.
pub fn call(name: &str) -> &str {
    let is_version = |it: &str| it.len() >= 4 && it.bytes().all(|byte| byte.is_ascii_digit());
    match name.rsplit_once("_v") {
        Some((stem, version)) if is_version(version) => stem,
        _ => name,
    }
}

pub struct Range<'a> {
    pub name: &'a str,
    pub kind: SpanKind,
    /// As JSON.
    pub sizes: Option<&'a str>,
}

/// `emit_nvtx` writes `aten::mm, seq = 3, op_id = 7, sizes = [[2, 3], [3, 4]]`.
pub fn range(text: &str) -> Range<'_> {
    let fields = [", seq = ", ", op_id = ", ", sizes = "];
    let end = fields.iter().filter_map(|field| text.find(field)).min();
    let name = &text[..end.unwrap_or(text.len())];
    let is_namespace = |it: &str| {
        it.bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    };
    let is_operator = name.split_once("::").is_some_and(|(namespace, _)| {
        namespace == "aten" || (end.is_some() && is_namespace(namespace))
    });
    let kind = match naming::operator_kind(name) {
        SpanKind::Autograd if end.is_some() => SpanKind::Autograd,
        SpanKind::Op if is_operator => SpanKind::Op,
        _ => SpanKind::Annotation,
    };
    let sizes = text.split_once(", sizes = ").map(|(_, rest)| {
        let (sizes, _) = rest.split_once(", input_op_ids").unwrap_or((rest, ""));
        sizes
    });
    Range { name, kind, sizes }
}
