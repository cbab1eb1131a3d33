//! What memprof may do, and on whose behalf.

use std::ffi::CString;

use nix::unistd::{Gid, Uid, User, getgrouplist};
pub use rustix::thread::CapabilitySet;

pub fn capabilities() -> CapabilitySet {
    rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

/// Makes the calling thread, and no other, act as this user from now on. Its real ids stay, so the user cannot signal it.
pub fn become_in_this_thread(uid: u32, gid: u32) -> std::io::Result<()> {
    use rustix::thread::{self, Gid, Uid};
    if (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()) != (uid, gid) {
        thread::set_thread_groups(&[])?;
        thread::set_thread_res_gid(None, Gid::from_raw(gid), None)?;
        thread::set_thread_res_uid(None, Uid::from_raw(uid), None)?;
    }
    Ok(())
}

/// Runs `work` where no absolute path leads to a file, if this process may set such a place up. That spares it the
/// reading of files that it does not need; it is no sandbox.
pub fn without_files<T: Send>(work: fn() -> T) -> T {
    let confined = move || {
        // SAFETY: only the root and the working directory are unshared, and only for this thread, which then ends.
        let unshared = unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) };
        let _ = unshared.and_then(|()| rustix::process::chroot("/proc/self/fdinfo"));
        work()
    };
    std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, confined).ok()?.join().ok())
        .unwrap_or_else(work)
}

/// The user who ran memprof through sudo.
#[derive(Clone, Copy, Debug)]
pub struct Invoker {
    pub uid: u32,
    pub gid: u32,
}

impl Invoker {
    pub fn find() -> Option<Self> {
        let id = |name| std::env::var(name).ok()?.parse().ok();
        let invoker = Self { uid: id("SUDO_UID")?, gid: id("SUDO_GID")? };
        (Uid::effective().is_root() && invoker.uid != 0).then_some(invoker)
    }

    /// The user's entry in the user database, if there is one.
    pub(super) fn account(self) -> Option<User> {
        User::from_uid(Uid::from_raw(self.uid)).ok().flatten()
    }

    pub(super) fn groups(self) -> Vec<Gid> {
        let gid = Gid::from_raw(self.gid);
        let listed = self.account().and_then(|user| getgrouplist(&CString::new(user.name).ok()?, gid).ok());
        listed.unwrap_or_else(|| vec![gid])
    }
}
