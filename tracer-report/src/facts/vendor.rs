//! Whose device ran the work, which decides what it is called and which tools apply.

use super::Report;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
    Ascend,
    Intel,
    Tpu,
    Unknown,
}

impl Report {
    /// Files often leave the device unnamed, so calls and kernels are clues too.
    pub(crate) fn vendor(&self) -> Vendor {
        let devices = &self.devices.rows;
        let is_named = |words: &[&str]| {
            let mut names = devices.iter().filter_map(|device| device.name.as_ref());
            names.any(|name| words.iter().any(|word| name.contains(word)))
        };
        let calls = |prefixes: &[&str]| {
            let mut names = (self.syncs.rows.iter().map(|it| &it.call)).chain(&self.launch_call);
            names.any(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
        };
        let kernels = || self.kernels.rows.iter();
        if self.tool() == "ascend" {
            Vendor::Ascend
        } else if is_named(&["TPU"]) {
            Vendor::Tpu
        } else if is_named(&["Intel"]) || calls(&["urEnqueue", "piEnqueue", "zeCommand"]) {
            Vendor::Intel
        } else if self.tool() == "rocprof"
            || is_named(&["AMD", "Instinct", "Radeon"])
            || calls(&["hip"])
            || kernels().any(|it| it.name.ends_with(".kd") || it.name.starts_with("Cijk_"))
        {
            Vendor::Amd
        } else if matches!(self.tool(), "systrace" | "nsys")
            || devices.iter().any(|it| it.compute_capability.is_some())
            || is_named(&["NVIDIA", "Tesla"])
            || calls(&["cuda", "cuLaunch", "cuGraph"])
            || (self.tool() == "xla" && kernels().any(|it| it.registers > Some(0)))
        {
            Vendor::Nvidia
        } else {
            Vendor::Unknown
        }
    }

    /// `GPU`, `NPU` or `TPU`.
    pub(crate) fn unit(&self) -> &'static str {
        match self.vendor() {
            Vendor::Ascend => "NPU",
            Vendor::Tpu => "TPU",
            _ => "GPU",
        }
    }
}
