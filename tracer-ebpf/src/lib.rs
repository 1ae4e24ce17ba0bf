//! The eBPF programs. `probes`, `stacks` and `threads` each become an object of their own: the
//! names of the programs and maps in the last two start with the module's.
#![no_std]

mod kernel;
mod probes;
mod stacks;
mod threads;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
