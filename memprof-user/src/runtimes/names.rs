//! Names that may become known only after the samples that need them.

use crate::process::SourceLine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(u32);

#[derive(Default)]
pub struct Names(Vec<Option<SourceLine>>);

impl Names {
    pub fn ticket(&mut self, name: Option<SourceLine>) -> Ticket {
        self.0.push(name);
        Ticket(self.0.len() as u32 - 1)
    }

    pub fn set(&mut self, ticket: Ticket, name: SourceLine) {
        self.0[ticket.0 as usize] = Some(name);
    }

    pub fn take(&mut self, ticket: Ticket) -> Option<SourceLine> {
        self.0[ticket.0 as usize].take()
    }
}
