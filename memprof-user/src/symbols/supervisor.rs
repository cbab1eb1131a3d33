//! Feeds the worker process from a thread of its own, so that sampling never waits for names.

use std::collections::VecDeque;
use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use super::worker::Recipe;
use super::{Detail, Reply, Request, debuginfod, worker};
use crate::sys::launch::CREDENTIALS;

/// For a file with its debug information, on top of the time allowed for downloads.
const DEADLINE: Duration = Duration::from_secs(30);
const DEADLINE_WITHOUT_DEBUG_INFO: Duration = Duration::from_secs(5);

/// `T` waits with a request and comes back with its reply. It keeps the request's files open.
pub struct Namer<T> {
    requests: Sender<Request>,
    replies: Receiver<Reply>,
    companions: VecDeque<T>,
}

impl<T> Namer<T> {
    pub fn start(recipe: Recipe) -> io::Result<Self> {
        let ((requests, queue), (done, replies)) = (mpsc::channel::<Request>(), mpsc::channel());
        std::thread::Builder::new().name("names".into()).spawn(move || {
            let mut worker = Worker::start(&recipe).ok();
            for mut request in queue {
                let reply = ask(&mut worker, &recipe, &request, DEADLINE + debuginfod::time_limit()).or_else(|| {
                    request.detail = Detail::OwnFunctions;
                    ask(&mut worker, &recipe, &request, DEADLINE_WITHOUT_DEBUG_INFO)
                });
                let _ = done.send(reply.unwrap_or_default());
            }
        })?;
        Ok(Self { requests, replies, companions: VecDeque::new() })
    }

    pub fn submit(&mut self, request: Request, companion: T) {
        let _ = self.requests.send(request);
        self.companions.push_back(companion);
    }

    /// The next reply if it is ready. It waits for it while more than `outstanding` are due.
    pub fn reply(&mut self, outstanding: usize) -> Option<(Reply, T)> {
        let reply = match self.companions.len() {
            0 => return None,
            due if due > outstanding => self.replies.recv().unwrap_or_default(),
            _ => self.replies.try_recv().ok()?,
        };
        Some((reply, self.companions.pop_front()?))
    }

    pub fn is_idle(&self) -> bool {
        self.companions.is_empty()
    }
}

/// A worker that fails is dropped, and the next request starts another.
fn ask(slot: &mut Option<Worker>, recipe: &Recipe, request: &Request, deadline: Duration) -> Option<Reply> {
    let exchange = || -> anyhow::Result<(Worker, Reply)> {
        let mut worker = slot.take().map_or_else(|| Worker::start(recipe), Ok)?;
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
    fn start(recipe: &Recipe) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&recipe.program);
        // In a group of its own, where the terminal's Ctrl-C does not reach it.
        command
            .arg0("memprof")
            .args([worker::VERB, &recipe.max_data_bytes.to_string()])
            .process_group(0)
            .env_remove(CREDENTIALS[0])
            .env_remove(CREDENTIALS[1]);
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
