//! One file for each output format.

pub mod bundle;
pub mod change;
pub mod chrome;
pub mod flame;
pub mod folded;
pub mod gate;
pub mod html;
pub mod info;
pub mod pprof;
pub mod ratio;
pub mod report;
pub mod summary;
pub mod text;
pub mod timeline;
pub mod top;
pub mod trace;
