//! Feeds the worker process from a thread of its own, so that sampling never waits for names.

use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use super::{Reply, Request, debuginfod, worker};

/// For a file with its debug information, on top of the time allowed for downloads.
const DEADLINE: Duration = Duration::from_secs(30);
const DEADLINE_WITHOUT_DEBUG_INFO: Duration = Duration::from_secs(5);
/// Each waiting request holds a file open.
const MAX_WAITING: usize = 64;

/// `T` travels with a request and comes back with its reply. It keeps the request's files open.
pub struct Namer<T> {
    requests: SyncSender<(Request, T)>,
    replies: Receiver<(Reply, T)>,
}

impl<T: Send + 'static> Namer<T> {
    /// `program` is memprof, which the worker runs as.
    pub fn start(program: PathBuf) -> io::Result<Self> {
        let (requests, queue) = mpsc::sync_channel::<(Request, T)>(MAX_WAITING);
        let (done, replies) = mpsc::channel();
        std::thread::Builder::new().name("names".into()).spawn(move || {
            let mut worker = Worker::start(&program).ok();
            for (mut request, companion) in queue {
                let reply = ask(&mut worker, &program, &request, DEADLINE + debuginfod::time_limit()).or_else(|| {
                    request.use_debug_info = false;
                    ask(&mut worker, &program, &request, DEADLINE_WITHOUT_DEBUG_INFO)
                });
                let _ = done.send((reply.unwrap_or_default(), companion));
            }
        })?;
        Ok(Self { requests, replies })
    }

    pub fn submit(&self, request: Request, companion: T) {
        let _ = self.requests.send((request, companion));
    }

    /// The replies that are ready.
    pub fn ready(&self) -> impl Iterator<Item = (Reply, T)> {
        self.replies.try_iter()
    }

    /// Waits for all the remaining replies.
    pub fn finish(self) -> impl Iterator<Item = (Reply, T)> {
        drop(self.requests);
        self.replies.into_iter()
    }
}

/// A worker that fails is dropped, and the next request starts another.
fn ask(slot: &mut Option<Worker>, program: &Path, request: &Request, deadline: Duration) -> Option<Reply> {
    let exchange = || -> anyhow::Result<(Worker, Reply)> {
        let mut worker = slot.take().map_or_else(|| Worker::start(program), Ok)?;
        worker.socket.get_ref().set_read_timeout(Some(deadline))?;
        worker.socket.get_ref().set_write_timeout(Some(deadline))?;
        worker.socket.get_mut().write_all(&rmp_serde::to_vec(request)?)?;
        let reply = rmp_serde::from_read(&mut worker.socket)?;
        Ok((worker, reply))
    };
    let (worker, reply) =
        { exchange }().inspect_err(|error| log::warn!("no names for {:?}: {error}", request.path)).ok()?;
    *slot = Some(worker);
    Some(reply)
}

struct Worker {
    child: Option<Child>,
    socket: BufReader<UnixStream>,
}

impl Worker {
    fn start(program: &Path) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(program);
        // In a group of its own, where the terminal's Ctrl-C does not reach it.
        command.arg0("memprof").arg(worker::VERB).process_group(0);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        if !log::log_enabled!(log::Level::Warn) {
            command.stderr(Stdio::null());
        }
        Ok(Self { child: Some(command.spawn()?), socket: BufReader::new(ours) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some(mut child) = self.child.take() else { return };
        let _ = child.kill();
        // One that is stuck on a hung mount takes its time to die.
        let _ = std::thread::Builder::new().spawn(move || child.wait());
    }
}
