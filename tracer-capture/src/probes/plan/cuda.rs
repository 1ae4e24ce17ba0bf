//! The CUDA calls that are probed: those that start device work or wait for it.

use tracer_store::event::CallClass;

/// Queries such as `cudaGetDevice` outnumber these ten to one, and must never match.
/// `__cudaLaunchKernel` only jumps to `cudaLaunchKernel`.
pub fn classify(symbol: &str) -> Option<CallClass> {
    let call = plain_name(symbol);
    let call = call.strip_prefix("cuda").or(call.strip_prefix("cu"))?;
    Some(match call {
        "LaunchKernel" | "LaunchKernelEx" | "LaunchKernelExC" | "LaunchCooperativeKernel" => {
            CallClass::Launch
        }
        "GraphLaunch" => CallClass::GraphLaunch,
        "DeviceSynchronize" | "CtxSynchronize" | "StreamSynchronize" | "EventSynchronize" => {
            CallClass::Sync
        }
        _ if call.starts_with("Memcpy") => CallClass::Copy,
        _ if call.starts_with("Memset") => CallClass::Memset,
        _ => return None,
    })
}

/// The name without the suffixes for API versions and per-thread streams.
pub fn plain_name(symbol: &str) -> &str {
    symbol.split('_').next().unwrap_or(symbol)
}

/// The few calls that are worth a link each, where the kernel cannot attach in bulk.
pub fn is_common(symbol: &str) -> bool {
    matches!(
        symbol,
        "cuLaunchKernel"
            | "cuLaunchKernelEx"
            | "cuGraphLaunch"
            | "cudaLaunchKernel"
            | "cudaLaunchKernelExC"
            | "cudaGraphLaunch"
            | "cudaMemcpyAsync"
            | "cudaMemsetAsync"
            | "cudaDeviceSynchronize"
            | "cudaStreamSynchronize"
            | "cudaEventSynchronize"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_and_waits_are_probed_and_queries_are_not() {
        assert_eq!(classify("cuLaunchKernel_ptsz"), Some(CallClass::Launch));
        assert_eq!(classify("cuMemcpyHtoDAsync_v2"), Some(CallClass::Copy));
        assert_eq!(classify("cudaStreamSynchronize"), Some(CallClass::Sync));
        for symbol in ["cudaGetDevice", "__cudaLaunchKernel", "cuLaunchHostFunc"] {
            assert_eq!(classify(symbol), None);
        }
    }
}
