//! The eBPF programs. Each module becomes an object of its own: the names of the programs and maps
//! in `stacks` and `threads` start with the module's.
#![no_std]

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
