//! Serves `/health`, and `/metrics` for Prometheus.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::status::{Pushed, Shared, Status};

/// For a whole request. They are answered one at a time.
const PATIENCE: Duration = Duration::from_secs(1);
/// A window is written at most this long after it is closed.
const WRITING: Duration = Duration::from_secs(15);

/// A name, its help, and each value with its labels.
type Family = (&'static str, &'static str, Vec<(String, f64)>);

pub fn serve(address: SocketAddr, window: Duration, shared: &Arc<Shared>) -> Result<()> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; choose another with --metrics"))?;
    let (shared, start) = (Arc::clone(shared), Instant::now());
    let answer = move |mut stream: TcpStream| -> io::Result<()> {
        let path = requested_path(&mut stream)?;
        let status = shared.status();
        let is_healthy = status.last_written.unwrap_or(start).elapsed() < 2 * window + WRITING;
        let (code, body) = match path.split('?').next() {
            Some("/metrics") => ("200 OK", figures(&status, is_healthy)),
            Some("/health") if is_healthy => ("200 OK", "ok\n".to_owned()),
            Some("/health") => {
                ("503 Service Unavailable", "no window has been written lately; see the log\n".to_owned())
            }
            _ => ("404 Not Found", "there are /metrics and /health\n".to_owned()),
        };
        drop(status);
        stream.set_write_timeout(Some(PATIENCE))?;
        let head =
            format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close", body.len());
        stream.write_all(format!("HTTP/1.1 {code}\r\n{head}\r\n\r\n{body}").as_bytes())
    };
    let work = move || {
        loop {
            // With no descriptor free, accepting fails at once, again and again.
            let stream = listener.accept().inspect_err(|_| std::thread::sleep(PATIENCE));
            let _ = stream.and_then(|(stream, _)| answer(stream));
        }
    };
    Ok(std::thread::Builder::new().name("metrics".into()).spawn(work).map(drop)?)
}

fn requested_path(stream: &mut TcpStream) -> io::Result<String> {
    let (mut bytes, mut length, start) = ([0; 8192], 0, Instant::now());
    loop {
        stream.set_read_timeout(Some(PATIENCE.saturating_sub(start.elapsed())))?;
        length +=
            Some(stream.read(&mut bytes[length..])?).filter(|&read| read > 0).ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&bytes[..length]).map_err(io::Error::other)?.is_complete() {
            return Ok(request.path.unwrap_or_default().to_owned());
        }
    }
}

fn figures(status: &Status, is_healthy: bool) -> String {
    let one = |value: u64| vec![(String::new(), value as f64)];
    let pushed = |value: &dyn Fn(&Pushed) -> u64| {
        status.pushed.iter().map(|(to, pushed)| (format!("{{to=\"{to}\"}}"), value(pushed) as f64)).collect()
    };
    let losses =
        status.losses.iter().map(|(reason, &count)| (format!("{{reason=\"{reason}\"}}"), count as f64)).collect();
    let families: [Family; 16] = [
        ("healthy", "Whether windows are being written", one(is_healthy.into())),
        (
            "cpu_seconds_total",
            "CPU time of the agent's processes, without its time in BPF",
            vec![(String::new(), status.cpu_ns as f64 / 1e9)],
        ),
        ("memory_bytes", "Resident memory of the agent's processes, with its BPF maps", one(status.memory_bytes)),
        ("disk_bytes", "Size of the agent's files", one(status.kept.iter().map(|kept| kept.disk_bytes).sum())),
        ("rate_halvings", "How often the sampling rate is halved", one(status.halvings.into())),
        ("windows_total", "Windows written", one(status.written_windows)),
        ("windows_dropped_total", "Windows that could not be written", one(status.dropped_windows)),
        ("samples_total", "Stacks taken", one(status.samples)),
        ("losses_total", "Samples lost, stacks cut and files without names", losses),
        (
            "push_backlog_windows",
            "Windows that wait to be pushed",
            pushed(&|pushed| status.next_number.saturating_sub(pushed.next)),
        ),
        ("push_windows_total", "Windows pushed", pushed(&|pushed| pushed.windows)),
        ("push_requests_total", "Requests that were accepted", pushed(&|pushed| pushed.requests)),
        ("push_bytes_total", "Bytes in those requests", pushed(&|pushed| pushed.bytes)),
        ("push_failures_total", "Attempts that failed and were repeated", pushed(&|pushed| pushed.failures)),
        ("push_refused_total", "Requests that were refused for good", pushed(&|pushed| pushed.refused)),
        (
            "push_skipped_windows_total",
            "Windows that were too old, deleted or damaged",
            pushed(&|pushed| pushed.skipped_windows),
        ),
    ];
    let family = |(name, help, values): Family| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let lines: String = values.iter().map(|(labels, value)| format!("memprof_{name}{labels} {value}\n")).collect();
        format!("# HELP memprof_{name} {help}\n# TYPE memprof_{name} {kind}\n{lines}")
    };
    families.into_iter().map(family).collect()
}
