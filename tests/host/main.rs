//! Tests that need compilers or Debian's own programs.

mod debian;
mod debug_files;
mod toolchains;
