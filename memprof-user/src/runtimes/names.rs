//! Names that may become known only after the samples that need them.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use by_address::ByAddress;

use crate::process::SourceLine;

#[derive(Debug, Default)]
struct Slot {
    name: OnceCell<SourceLine>,
    is_unchained: Cell<bool>,
}

/// Its clones are the same ticket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ticket(ByAddress<Rc<Slot>>);

impl Ticket {
    pub fn name(&self) -> Option<&SourceLine> {
        self.0.name.get()
    }

    /// Whether the code keeps no frame pointers, so that no stack under it is whole.
    pub fn is_unchained(&self) -> bool {
        self.0.is_unchained.get()
    }

    pub(super) fn set_name(&self, name: SourceLine) {
        let _ = self.0.name.set(name);
    }

    pub(super) fn set_unchained(&self, is_unchained: bool) {
        self.0.is_unchained.set(is_unchained);
    }

    /// Whether anything else still has it.
    pub(super) fn is_in_use(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }
}
