//! What the BPF programs and user space agree on: settings going in, records coming out, and the
//! sampling arithmetic, which lives here so that it can be tested outside the kernel.
#![cfg_attr(not(test), no_std)]

mod byte_sampler;
mod loss;
mod records;
mod settings;
mod state;

pub use byte_sampler::*;
pub use loss::*;
pub use records::*;
pub use settings::*;
pub use state::*;
