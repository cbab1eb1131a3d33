//! Fetches debug files from the servers in `DEBUGINFOD_URLS`. Without it, nothing reaches the network.

use std::env::{var, var_os};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ureq::tls::{RootCerts, TlsConfig};

use super::debug_file::has_build_id;

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_FILE_BYTES: u64 = 2 << 30;
/// The files used longest ago are deleted to keep the cache under this size.
const MAX_CACHE_BYTES: u64 = 4 << 30;
/// A build that no server had is not asked for again within this time.
const MISS_LIFETIME: Duration = Duration::from_secs(600);

fn servers() -> Vec<String> {
    let urls = var("DEBUGINFOD_URLS").unwrap_or_default();
    urls.split_whitespace().filter(|url| url.contains("://")).map(|url| url.trim_end_matches('/').to_owned()).collect()
}

/// The time for all downloads of one recording together.
pub fn time_limit() -> Duration {
    let seconds =
        var("DEBUGINFOD_MAXTIME").ok().and_then(|seconds| seconds.parse::<u32>().ok()).filter(|&seconds| seconds > 0);
    if servers().is_empty() {
        Duration::ZERO
    } else {
        seconds.map_or(DEFAULT_TIME_LIMIT, |seconds| Duration::from_secs(seconds.into()))
    }
}

fn cache_directory() -> Option<PathBuf> {
    let cache = var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    Some(cache.join("memprof/debuginfod"))
}

pub struct Client {
    servers: Vec<String>,
    /// `None` if there are no servers.
    cache: Option<PathBuf>,
    time_left: Duration,
    notes: Vec<String>,
}

impl Client {
    pub fn from_environment() -> Self {
        let servers = servers();
        Self {
            cache: cache_directory().filter(|_| !servers.is_empty()),
            servers,
            time_left: time_limit(),
            notes: Vec::new(),
        }
    }

    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    pub fn fetch(&mut self, build_id: &[u8]) -> Option<File> {
        let cache = self.cache.clone().filter(|_| !build_id.is_empty())?;
        let path = cache.join(hex::encode(build_id));
        if let Ok(file) = File::open(&path) {
            if has_build_id(&file, build_id) {
                let _ = file.set_modified(std::time::SystemTime::now());
                return Some(file);
            }
            // An empty file marks a miss.
            if file
                .metadata()
                .and_then(|metadata| metadata.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age < MISS_LIFETIME))
            {
                return None;
            }
        }
        let asked = self.servers.len();
        for server in self.servers.clone() {
            let started = Instant::now();
            let result = download(&server, build_id, self.time_left, &cache, &path);
            self.time_left = self.time_left.saturating_sub(started.elapsed());
            match result {
                Ok(Some(file)) => return Some(file),
                Ok(None) => {}
                Err(error) => {
                    // Only the host, since a URL can hold a password.
                    let host = server
                        .parse::<ureq::http::Uri>()
                        .ok()
                        .and_then(|uri| uri.host().map(str::to_owned))
                        .unwrap_or_default();
                    self.notes.push(format!("gave up on the debuginfod server {host}: {error}. DEBUGINFOD_MAXTIME sets the time limit in seconds"));
                    self.servers.retain(|other| *other != server);
                }
            }
        }
        if asked > 0 && asked == self.servers.len() {
            let _ = std::fs::write(&path, b"");
        }
        None
    }
}

/// `None` if the server does not have the file.
fn download(server: &str, build_id: &[u8], time_limit: Duration, cache: &Path, path: &Path) -> Result<Option<File>> {
    std::fs::create_dir_all(cache)?;
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let agent: ureq::Agent =
        ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(time_limit)).build().into();
    let mut response = match agent.get(format!("{server}/buildid/{}/debuginfo", hex::encode(build_id))).call() {
        Err(ureq::Error::StatusCode(404)) => return Ok(None),
        response => response?,
    };
    let mut file = tempfile::NamedTempFile::new_in(cache)?;
    std::io::copy(&mut response.body_mut().with_config().limit(MAX_FILE_BYTES).reader(), &mut file)?;
    ensure!(has_build_id(file.as_file(), build_id), "it sent a file with another build id");
    let file = file.persist(path)?;
    trim(cache);
    Ok(Some(file))
}

fn trim(cache: &Path) {
    let describe = |entry: std::fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    };
    let mut files: Vec<_> = std::fs::read_dir(cache).into_iter().flatten().flatten().filter_map(describe).collect();
    files.sort_unstable();
    let mut kept = 0;
    for (_, size, path) in files.into_iter().rev() {
        kept += size;
        if kept > MAX_CACHE_BYTES {
            let _ = std::fs::remove_file(path);
        }
    }
}
