//! `memprof push`, and the options that the agent shares with it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::event;
use super::print::say;
use super::source::SourceArgs;
use crate::push::{Access, Answer, Client, Protocol, Secret, pause};
use crate::render::text::utc;
use crate::sys::clock;
use crate::sys::launch::CREDENTIALS;

const ATTEMPTS: u32 = 5;
/// With --now, a longer recording still starts no further back than this.
const LONGEST_SHIFT_NS: u64 = 1800 * 1_000_000_000;
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
pub struct Args {
    /// Send it as if it had ended just now; Pyroscope refuses what is over an hour old
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    servers: ServerArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Pushing")]
pub struct ServerArgs {
    /// Push to this Pyroscope server, such as http://localhost:4040
    #[arg(long, value_name = "URL")]
    pyroscope: Option<String>,
    /// Push to this OTLP/HTTP receiver, such as http://localhost:4318
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
    /// A label for every series
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    labels: Vec<(String, String)>,
    /// A file with a bearer token [or $MEMPROF_BEARER_TOKEN]
    #[arg(long, value_name = "FILE")]
    bearer_token_file: Option<PathBuf>,
    /// A file with USER:PASSWORD [or $MEMPROF_BASIC_AUTH]
    #[arg(long, value_name = "FILE")]
    basic_auth_file: Option<PathBuf>,
    /// A file with the tenant, for X-Scope-OrgID [or $MEMPROF_TENANT]
    #[arg(long, value_name = "FILE")]
    tenant_file: Option<PathBuf>,
    /// Trust these certificate authorities in place of the system's
    #[arg(long, value_name = "FILE.pem")]
    ca_file: Option<PathBuf>,
    /// A client certificate
    #[arg(long, value_name = "FILE.pem")]
    cert_file: Option<PathBuf>,
    /// Its key [default: the certificate's file]
    #[arg(long, value_name = "FILE.pem")]
    key_file: Option<PathBuf>,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let is_plain = |key: &str| {
        key.starts_with(|c: char| c.is_ascii_alphabetic())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c))
    };
    let pair = text.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
    let (key, value) = pair
        .filter(|(key, value)| is_plain(key) && !value.is_empty() && text.len() <= 1024)
        .ok_or("give KEY=VALUE, with a key of letters, digits, _ and .")?;
    Ok((key.to_owned(), value.to_owned()))
}

impl ServerArgs {
    pub fn clients(&self) -> Result<Vec<Client>> {
        let secret = |file: &Option<PathBuf>, variable| {
            file.clone()
                .map(Secret::File)
                .or_else(|| std::env::var(variable).ok().filter(|text| !text.is_empty()).map(Secret::Text))
        };
        ensure!(
            self.key_file.is_none() || self.cert_file.is_some(),
            "--key-file needs its certificate. Add --cert-file"
        );
        let access = Access {
            bearer_token: secret(&self.bearer_token_file, CREDENTIALS[0]),
            basic_auth: secret(&self.basic_auth_file, CREDENTIALS[1]),
            tenant: secret(&self.tenant_file, "MEMPROF_TENANT"),
            authority: self.ca_file.clone(),
            identity: self
                .cert_file
                .clone()
                .map(|certificate| (certificate.clone(), self.key_file.clone().unwrap_or(certificate))),
        };
        ensure!(
            self.pyroscope.is_none()
                || self.otlp.is_none()
                || access.bearer_token.is_none() && access.basic_auth.is_none(),
            "one server's credentials would reach the other. Give --pyroscope or --otlp, not both"
        );
        let urls = [(Protocol::Pyroscope, &self.pyroscope), (Protocol::Otlp, &self.otlp)];
        let client = |(protocol, url): (_, &Option<String>)| {
            Some(Client::new(protocol, url.as_ref()?, access.clone(), self.labels.iter().cloned().collect()))
        };
        urls.into_iter().filter_map(client).collect()
    }
}

pub fn run(args: &Args) -> Result<()> {
    let clients = args.servers.clients()?;
    ensure!(!clients.is_empty(), "nowhere to push to. Add --pyroscope URL or --otlp URL");
    let mut recording = args.source.load()?;
    event::choose(&recording, None)?;
    let [start_ns, end_ns] = recording.run.span_ns();
    (recording.run.start_unix_ns, recording.run.duration_ns) = (start_ns, end_ns.saturating_sub(start_ns));
    if args.now || recording.run.start_unix_ns == 0 {
        let length_ns = recording.run.duration_ns.min(LONGEST_SHIFT_NS);
        recording.run.start_unix_ns = clock::unix_ns().saturating_sub(length_ns);
    }
    for client in clients {
        let requests = client.requests(&recording);
        for (done, request) in requests.iter().enumerate() {
            if let Err(reason) = deliver(&client, request) {
                let is_old = Duration::from_nanos(clock::unix_ns().saturating_sub(recording.run.start_unix_ns))
                    > client.max_age();
                let hint = if is_old {
                    format!(". It is from {}: --now sends it as new", utc(recording.run.start_unix_ns))
                } else {
                    String::new()
                };
                bail!(
                    "the push to {} failed after {done} of {} requests: {reason}{hint}",
                    client.name(),
                    requests.len()
                );
            }
        }
        say(&format!(
            "Pushed to {}: {} requests, {} bytes.\n",
            client.name(),
            requests.len(),
            requests.iter().map(Vec::len).sum::<usize>()
        ));
    }
    Ok(())
}

fn deliver(client: &Client, request: &[u8]) -> Result<(), String> {
    let mut failures = 0;
    loop {
        match client.send(request) {
            Answer::Accepted => return Ok(()),
            Answer::Failed { is_passing: true, wait, .. } if failures + 1 < ATTEMPTS => {
                std::thread::sleep(pause(failures, LONGEST_PAUSE, wait))
            }
            Answer::Refused(reason) | Answer::Failed { reason, .. } => return Err(reason),
        }
        failures += 1;
    }
}
