//! The copied bytes of a stack.

use memprof_common::{Loss, STACK_PAGE, Sample};

#[derive(Clone, Copy)]
pub struct StackBytes<'a> {
    pub sample: &'a Sample,
    pub bytes: &'a [u8],
}

impl StackBytes<'_> {
    pub fn word(&self, address: u64) -> Result<u64, Loss> {
        let (mut offset, gap_start) =
            (address.wrapping_sub(self.sample.stack_base), self.sample.first_upper_page * STACK_PAGE as u64);
        if offset >= gap_start {
            offset = offset
                .checked_sub(self.sample.gap_bytes)
                .filter(|&offset| offset >= gap_start)
                .ok_or(Loss::StackTooDeep)?;
        }
        let word = self.bytes.get(offset as usize..).and_then(|rest| rest.first_chunk()).ok_or(Loss::StackTooDeep)?;
        let is_unread =
            self.sample.unread_pages.checked_shr(offset as u32 / STACK_PAGE as u32).is_some_and(|bits| bits & 1 != 0);
        if is_unread { Err(Loss::StackUnreadable) } else { Ok(u64::from_ne_bytes(*word)) }
    }
}
