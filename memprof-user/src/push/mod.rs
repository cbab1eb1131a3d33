//! Sends recordings to Pyroscope, and to whatever speaks OTLP.

mod http;
mod otlp;
mod pyroscope;
mod series;

use std::time::Duration;

use anyhow::{Result, ensure};
pub use http::{Access, Secret};
pub use series::Labels;

use crate::model::Recording;
use crate::procfs::System;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Pyroscope,
    Otlp,
}

pub enum Answer {
    Accepted,
    /// The server will never take this request.
    Refused(String),
    Failed {
        reason: String,
        /// How long the server wants to be left alone.
        wait: Duration,
        /// Whether it may pass with nobody mending anything.
        is_passing: bool,
    },
}

pub struct Client {
    protocol: Protocol,
    server: http::Server,
    labels: Labels,
}

impl Client {
    pub fn new(protocol: Protocol, url: &str, access: Access, labels: Labels) -> Result<Self> {
        ensure!(labels.len() <= series::MAX_OWN_LABELS, "a series has room for {} of --label", series::MAX_OWN_LABELS);
        let path = if protocol == Protocol::Pyroscope { pyroscope::PATH } else { otlp::PATH };
        Ok(Self { protocol, server: http::Server::new(url, path, access)?, labels })
    }

    pub fn name(&self) -> &'static str {
        if self.protocol == Protocol::Pyroscope { "pyroscope" } else { "otlp" }
    }

    /// Older windows are not worth sending. Pyroscope refuses them after an hour.
    pub fn max_age(&self) -> Duration {
        Duration::from_secs(if self.protocol == Protocol::Pyroscope { 59 * 60 } else { 24 * 3600 })
    }

    /// The bodies of the requests, the same each time for the same recording.
    pub fn requests(&self, recording: &Recording) -> Vec<Vec<u8>> {
        let series = series::split(recording, &System::default(), &self.labels);
        match self.protocol {
            Protocol::Pyroscope => pyroscope::requests(recording, &series),
            Protocol::Otlp => otlp::requests(recording, &series),
        }
    }

    pub fn send(&self, request: &[u8]) -> Answer {
        let headers = if self.protocol == Protocol::Pyroscope { pyroscope::HEADERS } else { otlp::HEADERS };
        let reply = match self.server.post(headers, request) {
            Ok(reply) => reply,
            Err(error) => {
                return Answer::Failed {
                    reason: format!("{error:#}"),
                    wait: Duration::ZERO,
                    is_passing: !error.is::<http::Misconfigured>(),
                };
            }
        };
        let said = self.server.harmless(&reply.body);
        let failed = |hint: &str, is_passing| Answer::Failed {
            reason: format!("HTTP {}{hint}: {said}", reply.status),
            wait: reply.wait,
            is_passing,
        };
        match (reply.status, self.protocol) {
            (200..300, Protocol::Otlp) => otlp::rejection(&reply.body)
                .map_or(Answer::Accepted, |why| Answer::Refused(self.server.harmless(why.as_bytes()))),
            (200..300, _) => Answer::Accepted,
            (400 | 413 | 422, _) | (500, Protocol::Otlp) => Answer::Refused(format!("HTTP {}: {said}", reply.status)),
            (408 | 429 | 500.., _) => failed("", true),
            // The windows are not at fault, and can wait for these to be mended.
            (300..400, _) => failed(", a redirect, which is never followed; give the URL that it leads to", false),
            (401 | 403, _) => failed("; check the credentials and the tenant", false),
            _ => failed("; check the URL", false),
        }
    }
}

/// How long to wait after so many failures. It is drawn by lot, so that a fleet does not come back all at once.
pub fn pause(failures: u32, longest: Duration, wait: Duration) -> Duration {
    let pause = (FIRST_PAUSE * (1 << failures.min(10))).min(longest);
    pause.mul_f64(0.5 + fastrand::f64() / 2.0) + wait.min(LONGEST_WAIT)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    let read = std::io::Read::read_to_end(
        &mut flate2::bufread::GzEncoder::new(bytes, flate2::Compression::fast()),
        &mut packed,
    );
    read.map(|_| packed).expect("memory can always be read")
}
