//! Feeds the worker process from a thread of its own, so that sampling never waits for names.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use super::worker::Recipe;
use super::{Detail, OsPath, Reply, Request, debuginfod, worker};
use crate::sys::launch::CREDENTIALS;

/// For a file with its debug information, on top of the time allowed for downloads.
const DEADLINE: Duration = Duration::from_secs(30);
const DEADLINE_WITHOUT_DEBUG_INFO: Duration = Duration::from_secs(5);
/// For so long, what has crashed or hung the worker is not tried again.
const SETBACKS_LAST: Duration = Duration::from_secs(600);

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
            let (mut worker, mut setbacks) = (Worker::start(&recipe).ok(), Setbacks::default());
            for request in queue {
                let _ = done.send(answer(&mut worker, &recipe, request, &mut setbacks));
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

/// By path and build id, how many tries at a file have failed, and when the last did.
type Setbacks = HashMap<(OsPath, Vec<u8>), (usize, Instant)>;

fn answer(worker: &mut Option<Worker>, recipe: &Recipe, mut request: Request, setbacks: &mut Setbacks) -> Reply {
    setbacks.retain(|_, (_, time)| time.elapsed() < SETBACKS_LAST);
    let file = (request.path.clone(), request.build_id.clone());
    let tries =
        [(request.detail, DEADLINE + debuginfod::time_limit()), (Detail::OwnFunctions, DEADLINE_WITHOUT_DEBUG_INFO)];
    for (failed, (detail, deadline)) in
        tries.into_iter().enumerate().skip(setbacks.get(&file).map_or(0, |known| known.0))
    {
        request.detail = detail;
        if let Some(mut reply) = ask(worker, recipe, &request, deadline) {
            let path = request.path.display();
            let note =
                || format!("skipped the debug information of {path}: it is damaged, or takes too much time or memory");
            reply.notes.extend((failed > 0).then(note));
            return reply;
        }
        setbacks.insert(file.clone(), (failed + 1, Instant::now()));
    }
    Reply::default()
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
