//! A scratch directory in which shell commands find memprof and the workloads.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::{Folded, Svg};

pub struct Sandbox(tempfile::TempDir);

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// What a workload reported under this name.
    #[track_caller]
    pub fn fact(&self, name: &str) -> f64 {
        let value = self.stdout.lines().rev().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no `{name}` in {self:?}")).parse().unwrap()
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, 0, "{self:#?}");
        self
    }
}

impl Default for Sandbox {
    fn default() -> Self {
        Self::inside(&std::env::temp_dir())
    }
}

impl Sandbox {
    /// For tests that mount something over `/tmp`.
    pub fn outside_tmp() -> Self {
        Self::inside(Path::new("/var/tmp"))
    }

    fn inside(parent: &Path) -> Self {
        let directory = tempfile::tempdir_in(parent).unwrap();
        // Some tests act as another user.
        std::fs::set_permissions(&directory, std::fs::Permissions::from_mode(0o777)).unwrap();
        Self(directory)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// In scripts, `$PROJECT` is the checkout, `$W` the directory of the workloads, `$SOURCES` that of their sources, and `$CFLAGS` how they are built.
    fn shell(&self, script: &str) -> Command {
        let memprof = PathBuf::from(std::env::var_os("MEMPROF").expect("run this through `cargo xtask test`"));
        let workloads = std::env::var("WORKLOADS").unwrap_or_else(|_| env!("OUT_DIR").to_owned());
        let [tools, path] = ["TOOLS", "PATH"].map(|name| std::env::var(name).unwrap_or_default());
        let path =
            format!("{}:{workloads}:{path}:{tools}/peers/bin:{tools}/go/bin", memprof.parent().unwrap().display());
        let mut command = Command::new("/bin/sh");
        command.args(["-ec", script]).current_dir(&self.0).env("PATH", path).env("W", workloads);
        command
            .env("SOURCES", Path::new(env!("CARGO_MANIFEST_DIR")).join("workloads"))
            .env("PROJECT", Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
            .env("CFLAGS", env!("WORKLOAD_FLAGS"));
        command.env_remove("DEBUGINFOD_URLS").env("XDG_CACHE_HOME", self.path("cache"));
        command
    }

    pub fn try_run(&self, script: &str) -> Output {
        let output = self.shell(script).stdin(Stdio::null()).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Output { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> Output {
        self.try_run(script).succeeded()
    }

    /// Checks that a command fails with memprof's own code and one message that has all of `words`.
    #[track_caller]
    pub fn refuses(&self, script: &str, words: &[&str]) {
        let output = self.try_run(script);
        let is_clear = output.stderr.lines().count() == 1 && words.iter().all(|word| output.stderr.contains(word));
        assert!(output.code == 2 && is_clear && output.stdout.is_empty(), "{script}: {output:#?}");
    }

    /// Starts a script, whose last command should be an `exec`.
    pub fn start(&self, script: &str) -> Background {
        let mut command = self.shell(script);
        command.env("MEMPROF_LOG", "memprof=info").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Background(command.process_group(0).spawn().unwrap())
    }

    /// Starts a workload, and waits until it is ready for [`Background::go`].
    pub fn start_ready(&self, script: &str) -> Background {
        let mut workload = self.start(script);
        read_until(workload.0.stdout.as_mut().unwrap(), "ready");
        workload
    }

    /// Starts memprof, and waits until it samples.
    pub fn start_sampling(&self, script: &str) -> Background {
        let mut memprof = self.start(script);
        read_until(memprof.0.stderr.as_mut().unwrap(), "sampling");
        memprof
    }

    /// Records a workload that is ready, from its go to its end.
    pub fn attach(&self, workload: Background, options: &str) -> Output {
        let memprof = self.start_sampling(&format!("exec memprof record -F 499 {options} -p {}", workload.pid()));
        let output = workload.go().succeeded();
        memprof.wait().succeeded();
        output
    }

    /// Records with these arguments, and returns the CPU profile.
    #[track_caller]
    pub fn record(&self, arguments: &str) -> Folded {
        self.run(&format!("memprof record {arguments}"));
        self.folded("")
    }

    /// Exports the latest recording with these options.
    #[track_caller]
    pub fn folded(&self, options: &str) -> Folded {
        Folded::parse(&self.run(&format!("memprof export recording.memprof --format folded {options}")).stdout)
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.run(script).stdout).unwrap()
    }

    #[track_caller]
    pub fn info(&self) -> Value {
        self.json("memprof info recording.memprof --json")
    }

    /// Runs the gate after `prefix`, and checks that its exit code goes with its verdict. Returns its JSON, and what it said.
    #[track_caller]
    pub fn gate(&self, prefix: &str, arguments: &str) -> (Value, String) {
        let output = self.try_run(&format!("{prefix} memprof gate --json - {arguments}"));
        let json: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"));
        assert_eq!(json["verdict"], ["pass", "regression", "", "inconclusive"][output.code as usize]);
        (json, output.stderr)
    }

    /// How often the latest recording lost something for this reason.
    pub fn losses(&self, reason: &str) -> u64 {
        self.info()["losses"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|loss| loss["reason"] == reason)
            .map(|loss| loss["count"].as_u64().unwrap())
            .sum()
    }

    /// The latest recording's processes of this name.
    pub fn processes(&self, name: &str) -> Vec<Value> {
        self.info()["processes"].as_array().unwrap().iter().filter(|process| process["name"] == name).cloned().collect()
    }

    /// Checks what each round of a heap workload adds: bytes and blocks in each of its processes, and bytes never freed.
    #[track_caller]
    pub fn assert_exact_heap(&self, preload: &str, command: &str, processes: usize, per_round: [f64; 2], leaked: f64) {
        let totals = |options: &str, rounds: u32| {
            self.run(&format!("LD_PRELOAD={preload} memprof record --heap {options} -- {command} {rounds}"));
            ["heap-alloc", "heap-alloc-objects"].map(|event| self.folded(&format!("-e {event}")).total())
        };
        let (few, many) = (totals("--heap-interval 1", 10), totals("--heap-interval 1", 110));
        assert_eq!([0, 1].map(|index| (many[index] - few[index]) / 100.0 / processes as f64), per_round, "{command}");
        let live = self.folded("-e heap-live");
        assert_eq!(
            (live.value("leaks"), live.value("allocates")),
            (110.0 * processes as f64 * leaked, 0.0),
            "{command}"
        );
        // Sampling changes nothing in the totals.
        assert_eq!(totals("--heap-interval 64K", 110), many, "{command}");
    }

    /// Runs a scenario of `browser/page.js` on the latest report.
    #[track_caller]
    pub fn browse(&self, scenario: &str) -> Output {
        self.run(&format!(
            "NODE_PATH=$TOOLS/node/node_modules node $SOURCES/../browser/page.js {scenario} memprof-report/index.html"
        ))
    }

    pub fn svg(&self, name: &str) -> Svg {
        Svg::parse(&self.read(name))
    }
}

/// A byte at a time, so that what follows stays in the pipe.
fn read_until(stream: &mut impl Read, word: &str) {
    let mut seen = String::new();
    for line in BufReader::with_capacity(1, stream).lines().map_while(Result::ok) {
        if line.split(' ').any(|other| other == word) {
            return;
        }
        seen += &line;
    }
    panic!("it ended without saying `{word}`: {seen}");
}

/// A process in a group of its own, which is killed if the test leaves it running.
pub struct Background(Child);

impl Background {
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("/bin/sh").args(["-c", &format!("kill -{name} {}", self.pid())]).status().unwrap().success()
        );
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.0.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Lets a workload that is ready go on, and waits for its end.
    pub fn go(mut self) -> Output {
        self.0.stdin.take().unwrap().write_all(b"go\n").unwrap();
        self.wait()
    }

    pub fn wait(mut self) -> Output {
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.0.stdout.take().unwrap().read_to_string(&mut stdout).unwrap();
        self.0.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        Output { code: self.0.wait().unwrap().code().unwrap_or(-1), stdout, stderr }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            let _ = Command::new("/bin/sh").args(["-c", &format!("kill -KILL -{}", self.pid())]).status();
            let _ = self.0.wait();
        }
    }
}
