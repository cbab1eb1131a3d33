//! memprof's BPF programs: thin samplers and counters over the shared `stack`, `filter`, `maps` and
//! `kernel` modules. `cargo xtask bpf` builds them. They also compile for the host, for clippy.
#![cfg_attr(
    target_arch = "bpf",
    no_std,
    no_main,
    feature(core_intrinsics),
    expect(internal_features, reason = "atomics")
)]
#![expect(unsafe_code, reason = "BPF helpers are foreign functions")]

mod filter;
mod kernel;
mod maps;
mod script;
mod stack;

mod heap;
mod kernel_name;
mod moves;
mod off_cpu;
mod pages;
mod process;
mod sample;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects an endless loop, so a program that could panic never loads.
    loop {}
}

#[cfg(not(target_arch = "bpf"))]
fn main() {}
