//! Connects to a target's Unix socket.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::target_file::own_path;

/// Connects to the socket that was located, if process `pid` is what listens there. Nothing waits longer than `patience`.
pub fn connect(located: &OwnedFd, pid: u32, patience: Duration) -> io::Result<UnixStream> {
    if rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(located)?.st_mode) != rustix::fs::FileType::Socket {
        return Err(io::Error::other("its socket is not one"));
    }
    let stream =
        UnixStream::from(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?);
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience))?;
    net::connect(&stream, &SocketAddrUnix::new(own_path(located))?)?;
    let listener = nix::sys::socket::getsockopt(&stream, nix::sys::socket::sockopt::PeerCredentials)?.pid();
    if listener as u32 == pid { Ok(stream) } else { Err(io::Error::other("another process listens on its socket")) }
}
