//! Waits, in tokio, for any of several descriptors.

use std::future::poll_fn;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::Poll;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Watch(Vec<AsyncFd<OwnedFd>>);

impl Watch {
    pub fn new<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<Self> {
        let register = |fd: BorrowedFd<'_>| {
            let own = fd.try_clone_to_owned()?;
            // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
            Ok(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?)
        };
        descriptors.map(register).collect::<io::Result<_>>().map(Self)
    }

    /// Returns once any has become readable since the last call.
    pub async fn readable(&self) {
        poll_fn(|context| {
            let mut any = Poll::Pending;
            for descriptor in &self.0 {
                if let Poll::Ready(Ok(mut guard)) = descriptor.poll_read_ready(context) {
                    guard.clear_ready();
                    any = Poll::Ready(());
                }
            }
            any
        })
        .await;
    }
}
