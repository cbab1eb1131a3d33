//! What the BPF programs and user space agree on: settings going in, records coming out, and the
//! sampling arithmetic, which lives here so that it can be tested outside the kernel.
#![cfg_attr(not(test), no_std)]

mod byte_sampler;
pub mod heap;
mod loss;
mod records;
mod script;
mod settings;
mod state;

pub use byte_sampler::*;
pub use loss::*;
pub use records::*;
pub use script::*;
pub use settings::*;
pub use state::*;

/// One step of a quick hash.
#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}
