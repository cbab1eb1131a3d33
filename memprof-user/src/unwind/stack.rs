//! The copied bytes of a stack.

use memprof_common::{Loss, STACK_PAGE};

#[derive(Clone, Copy)]
pub struct StackBytes<'a> {
    /// The address of the first byte.
    pub base: u64,
    pub bytes: &'a [u8],
    /// One bit for each page that could not be read.
    pub unread_pages: u64,
}

impl StackBytes<'_> {
    pub fn word(&self, address: u64) -> Result<u64, Loss> {
        let offset = address.wrapping_sub(self.base) as usize;
        let word = self.bytes.get(offset..).and_then(|rest| rest.first_chunk()).ok_or(Loss::StackTooDeep)?;
        let is_unread = self.unread_pages.checked_shr((offset / STACK_PAGE) as u32).is_some_and(|bits| bits & 1 != 0);
        if is_unread { Err(Loss::StackUnreadable) } else { Ok(u64::from_ne_bytes(*word)) }
    }
}
