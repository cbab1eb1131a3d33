//! The archive for a bug report: the machine, its snapshots, and a report for each stretch of one sampling rate.

use std::io;

use super::text::utc;
use super::{info, report};
use crate::analysis::filter::Filter;
use crate::model::Recording;

const DIRECTORY: &str = "memprof-bundle";
const COMPRESSION_LEVEL: u32 = 3;
/// The last of these has all the rest, whatever their rates.
const MAX_STRETCHES: usize = 64;
const CONTENTS: &str = "\
README.txt          this, and what was recorded
recording.memprof   all of it, for `memprof report` and `memprof top`
reports/            summary.txt and flame graphs, for each stretch of one sampling rate
snapshots/          vmstat, meminfo, pressure, lru_gen_full and processes, by time; `absent` lists what the kernel lacks
system/             the kernel's version, configuration and settings, and the hardware, by the time the agent started
";

/// `encoded` is the recording as a file. Returns a `.tar.xz`.
pub fn archive(recording: &Recording, encoded: &[u8]) -> io::Result<Vec<u8>> {
    let (mut archive, run) =
        (tar::Builder::new(xz2::write::XzEncoder::new(Vec::new(), COMPRESSION_LEVEL)), &recording.run);
    let mut add = |name: &str, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(run.start_unix_ns.saturating_add(run.duration_ns) / 1_000_000_000);
        archive.append_data(&mut header, format!("{DIRECTORY}/{name}"), bytes)
    };
    let moment = |time_ns: u64| utc(run.start_unix_ns.saturating_add(time_ns)).replace([':', '-'], "");
    add("README.txt", format!("{CONTENTS}\n{}", info::text(recording)).as_bytes())?;
    add("recording.memprof", encoded)?;
    for snapshot in &recording.snapshots {
        for (name, text) in &snapshot.files {
            let (folder, name) = name.split_once('/').unwrap_or(("snapshots", name));
            add(&format!("{folder}/{}/{name}", moment(snapshot.time_ns)), text.as_bytes())?;
        }
    }
    let rates = if recording.rates.is_empty() {
        vec![(0, run.frequency_hz, run.halvings)]
    } else {
        recording.rates.iter().take(MAX_STRETCHES).copied().collect()
    };
    for (index, &(since_ns, frequency_hz, halvings)) in rates.iter().enumerate() {
        let mut stretch = recording.clone();
        (stretch.run.frequency_hz, stretch.run.halvings) = (frequency_hz, halvings);
        stretch.rates.retain(|rate| index + 1 == MAX_STRETCHES && rate.0 >= since_ns);
        let (since_ns, until_ns) = (Some(since_ns).filter(|_| index > 0), rates.get(index + 1).map(|next| next.0));
        Filter { since_ns, until_ns, ..Filter::default() }.apply(&mut stretch);
        let folder = format!("reports/{}_{}Hz", moment(since_ns.unwrap_or(0)), stretch.run.rate_hz());
        for (name, text) in
            report::files(&stretch, &[], false)?.into_iter().filter(|(name, _)| !name.ends_with(".html"))
        {
            add(&format!("{folder}/{name}"), text.as_bytes())?;
        }
    }
    archive.into_inner()?.finish()
}
