//! Tests that change the whole machine, and so refuse to run anywhere but in the project's VMs.

mod agent;
mod cgroups;
mod kernel;
mod memory;
mod system;

use memprof_tests::Sandbox;

fn sandbox() -> Sandbox {
    assert!(std::env::var_os("OVERLAY_MODULE").is_some(), "run this through `cargo xtask vm`");
    Sandbox::default()
}
