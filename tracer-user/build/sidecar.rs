//! Builds the sidecar library that the binary embeds.

pub fn build() {}
