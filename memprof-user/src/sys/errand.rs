//! Runs a call that a target could block for ever, such as a read from a hung mount, on another
//! thread, and gives up on it after a deadline.

use std::cell::RefCell;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(1);
/// With this many threads stuck, further errands are refused.
const MAX_STUCK: usize = 64;

/// What an errand waits on. While one errand is stuck on it, others fail at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    /// A file, by device and inode. Once several files of a device are stuck, the whole device is.
    File(u64, u64),
    Process(u32),
}

const STUCK_FILES_PER_DEVICE: usize = 3;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Errands {
    runner: Option<(Sender<Job>, JoinHandle<()>)>,
    stuck: Vec<(Subject, JoinHandle<()>)>,
}

thread_local!(static ERRANDS: RefCell<Errands> = RefCell::default());

/// Returns what `job` returns, or `None` if it is stuck or panics.
pub fn run<T: Send + 'static>(subject: Subject, job: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    ERRANDS.with_borrow_mut(|errands| {
        if errands.is_hopeless(subject) {
            return None;
        }
        let (jobs, thread) = errands.runner.take().or_else(start_runner)?;
        let (reply, result) = mpsc::sync_channel(1);
        jobs.send(Box::new(move || drop(reply.send(job())))).ok()?;
        let result = result.recv_timeout(DEADLINE).ok();
        match result {
            Some(_) => errands.runner = Some((jobs, thread)),
            None => errands.stuck.push((subject, thread)),
        }
        result
    })
}

fn start_runner() -> Option<(Sender<Job>, JoinHandle<()>)> {
    let (jobs, queue) = mpsc::channel::<Job>();
    let thread = thread::Builder::new().name("errands".into()).spawn(move || queue.into_iter().for_each(|job| job()));
    Some((jobs, thread.ok()?))
}

impl Errands {
    fn is_hopeless(&mut self, subject: Subject) -> bool {
        self.stuck.retain(|(_, thread)| !thread.is_finished());
        let stuck = || self.stuck.iter().map(|&(other, _)| other);
        let on_same_device =
            |other: &Subject| matches!((subject, other), (Subject::File(a, _), Subject::File(b, _)) if a == *b);
        self.stuck.len() >= MAX_STUCK
            || stuck().any(|other| other == subject)
            || stuck().filter(on_same_device).count() >= STUCK_FILES_PER_DEVICE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_errand_blocks_only_its_own_subject_and_only_while_it_is_stuck() {
        let (release, wait) = mpsc::channel::<()>();
        assert_eq!(run(Subject::Process(1), move || wait.recv()), None);
        assert_eq!(run(Subject::Process(1), || 1), None);
        assert_eq!(run(Subject::Process(2), || 2), Some(2));
        drop(release);
        thread::sleep(Duration::from_millis(200));
        assert_eq!(run(Subject::Process(1), || 3), Some(3));
    }
}
