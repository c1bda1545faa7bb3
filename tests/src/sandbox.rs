//! A scratch folder in which command lines run, with recorder, perf and the workloads on `PATH`.

use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{env, path, thread};

use rustix::thread::move_into_link_name_space;
use tempfile::TempDir;

use crate::host;
use crate::perf_data::PerfData;
use crate::process::{Outcome, Running};
use crate::stats::{self, Stats};
use crate::turn::{self, Isolation, Permit, Turn};

/// The uid and gid of unprivileged commands. They differ, so that tests catch a mix-up.
pub const USER: u32 = 54321;
pub const GROUP: u32 = 54322;

/// The prefix that runs a command as [`USER`]. To run recorder, use [`Sandbox::as_user`].
pub const AS_USER: &str = "setpriv --reuid=54321 --regid=54322 --clear-groups";

const PERFS: [(&str, &str); 2] =
    [("perf-6.1", "RECORDER_PERF_6_1"), ("perf-6.12", "RECORDER_PERF_6_12")];

pub struct Sandbox {
    dir: TempDir,
    paranoia: OnceLock<host::SysctlGuard>,
    /// The sandbox's turn, which is held for as long as one of its processes needs it.
    turn: Mutex<Weak<Turn>>,
    isolation: Isolation,
    _permit: Permit,
}

impl Sandbox {
    /// A test that is [`Isolation::Alone`] must not have two sandboxes at once: it would deadlock.
    pub fn create(isolation: Isolation) -> Self {
        // Under emulation, any other work distorts what a test measures.
        let isolation = if host::is_emulated() { Isolation::Alone } else { isolation };
        let permit = turn::admit(isolation);
        turn::set_idle(true);
        let sandbox = Self {
            dir: tempfile::tempdir().unwrap(),
            paranoia: OnceLock::new(),
            turn: Mutex::default(),
            isolation,
            _permit: permit,
        };
        fs::create_dir(sandbox.path("bin")).unwrap();
        sandbox.link("recorder", &recorder());
        for workload in fs::read_dir(env!("OUT_DIR")).unwrap().flatten() {
            sandbox.link(workload.file_name().to_str().unwrap(), &workload.path());
        }
        for (name, variable) in
            PERFS.into_iter().chain([("tokio-callers", "RECORDER_TOKIO_CALLERS")])
        {
            env::var_os(variable).inspect(|perf| sandbox.link(name, perf.as_ref()));
        }
        sandbox
    }

    fn link(&self, name: &str, program: &Path) {
        symlink(path::absolute(program).unwrap(), self.path("bin").join(name)).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Lets every user read and enter the sandbox, and copies the given workloads into it.
    pub fn open_to_all(&self, workloads: &[&str]) {
        fs::set_permissions(&self.dir, Permissions::from_mode(0o755)).unwrap();
        for name in workloads {
            fs::copy(self.path("bin").join(name), self.path(name)).unwrap();
        }
    }

    /// Keeps other tests from recording until the result is dropped. Commands take a turn
    /// themselves, so this is needed only to hold the turn between two commands.
    pub fn take_turn(&self) -> Arc<Turn> {
        let mut own = self.turn.lock().unwrap();
        own.upgrade().unwrap_or_else(|| {
            let turn = Arc::new(Turn::take(self.isolation));
            *own = Arc::downgrade(&turn);
            turn
        })
    }

    /// Starts a shell command line. The shell replaces itself with the command.
    pub fn spawn(&self, line: &str) -> Running {
        self.start(line, true)
    }

    fn start(&self, line: &str, needs_turn: bool) -> Running {
        let turn =
            if needs_turn { Some(self.take_turn()) } else { self.turn.lock().unwrap().upgrade() };
        let is_idle = turn.is_none() && turn::can_idle();
        let search_path = format!("{}:{}", self.path("bin").display(), env::var("PATH").unwrap());
        // Reset signals, or the command would inherit any that the tests ignore or block, as under
        // nohup.
        let mut shell = Command::new("env");
        shell
            .arg("--default-signal")
            .args(if is_idle { &["chrt", "--idle", "0"][..] } else { &[] })
            .args(["sh", "-c"])
            .arg(format!("exec {line}"))
            .current_dir(&self.dir)
            .env_clear();
        shell.env("PATH", search_path).env("HOME", self.dir.path()).env("TMPDIR", self.dir.path());
        // Go would otherwise compile its standard library in each sandbox.
        shell.envs(env::home_dir().map(|home| ("GOCACHE", home.join(".cache/go-build"))));
        turn::set_idle(false);
        let running = Running::spawn(line, &mut shell, turn);
        turn::set_idle(is_idle);
        running
    }

    /// Runs a command line with stdin from /dev/null. If stdin were a pipe, perf would read its
    /// recording from it.
    #[track_caller]
    pub fn run(&self, line: &str) -> Outcome {
        self.start(&format!("{line} < /dev/null"), turn::may_record(line)).finish()
    }

    /// Saves a script as the file `script`, and runs it with `interpreter`.
    #[track_caller]
    pub fn run_script(&self, interpreter: &str, script: &str) -> Outcome {
        fs::write(self.path("script"), script).unwrap();
        let _turn = turn::may_record(script).then(|| self.take_turn());
        self.run(&format!("{interpreter} script"))
    }

    /// Runs `recorder record`, which has to succeed, and parses what it wrote.
    #[track_caller]
    pub fn record(&self, arguments: &str) -> PerfData {
        self.run(&format!("recorder record {arguments}")).succeeds();
        self.recording()
    }

    /// Starts `recorder record` on running tasks, and returns once it is recording. Stop it with
    /// [`Running::finish`].
    #[track_caller]
    pub fn attach(&self, arguments: &str) -> Running {
        let mut recorder = self.spawn(&format!("recorder record {arguments} -- sh -c 'echo; cat'"));
        recorder.read_line();
        recorder
    }

    pub fn recording(&self) -> PerfData {
        PerfData::parse(&fs::read(self.path("perf.data")).unwrap())
    }

    #[track_caller]
    pub fn stats(&self) -> Stats {
        Stats::parse(&self.run("recorder report -f --stats --json").succeeds().stdout)
    }

    /// Returns each function's sample count according to `recorder report`, hottest first.
    #[track_caller]
    pub fn functions(&self) -> Vec<(String, u64)> {
        let report = self.run(&format!("recorder report -f {}", stats::BY_FUNCTION)).succeeds();
        stats::parse_functions(&report.stdout)
    }

    /// Returns the names of the installed versions of perf. Reports a skip for each missing one.
    pub fn perfs(&self) -> Vec<&'static str> {
        // The arm64 guest has only Debian's perf 6.1.
        let expected = if cfg!(target_arch = "aarch64") { &PERFS[..1] } else { &PERFS };
        expected.iter().map(|&(name, _)| name).filter(|name| self.has_perf(name)).collect()
    }

    /// Whether a program is on `PATH`. Reports a skip if it is not.
    pub fn has_program(&self, name: &str) -> bool {
        let found = self.run(&format!("sh -c 'command -v {name}'")).status.success();
        if !found {
            host::skip(&format!("needs {name}: run `cargo xtask test`"));
        }
        found
    }

    pub fn has_perf(&self, name: &str) -> bool {
        let found = self.path("bin").join(name).exists();
        if !found {
            host::skip(&format!("needs {name}: run `cargo xtask test`"));
        }
        found
    }

    /// Returns the output of a perf command, which has to succeed and print nothing to stderr.
    #[track_caller]
    pub fn perf(&self, name: &str, arguments: &str) -> String {
        let outcome = self.run(&format!("{name} {arguments}")).succeeds();
        assert_eq!(outcome.stderr, "", "{name} {arguments}");
        outcome.stdout
    }

    /// Like [`Self::perf`], but allows the warning in which perf 6.1 calls filtered samples lost.
    #[track_caller]
    pub fn perf_on_filtered(&self, name: &str, arguments: &str) -> String {
        let outcome = self.run(&format!("{name} {arguments}")).succeeds();
        let is_lost_warning = |line: &str| {
            name == "perf-6.1" && (line == "Warning:" || line.contains(" samples and lost "))
        };
        assert!(
            outcome.stderr.lines().all(|line| line.is_empty() || is_lost_warning(line)),
            "{outcome:?}"
        );
        outcome.stdout
    }

    /// Runs `work`, and every process that it starts, in a new network namespace with only
    /// loopback.
    pub fn with_only_loopback(&self, work: impl FnOnce() + Send) {
        let mut holder = self.spawn("unshare --net sh -c 'ip link set lo up; echo; cat'");
        holder.read_line();
        let network = fs::File::open(format!("/proc/{}/ns/net", holder.pid())).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                move_into_link_name_space(network.as_fd(), None).unwrap();
                work();
            });
        });
    }

    /// Opens the sandbox to [`USER`], and returns the prefix that runs a command as that user with
    /// the given capabilities, such as `["bpf"]`. Debian's `perf_event_paranoid` lets no such user
    /// record, so in a VM it is set to the upstream default until the sandbox is dropped.
    pub fn as_user(&self, capabilities: &[&str]) -> String {
        if host::is_emulated() {
            self.paranoia.get_or_init(|| host::SysctlGuard::new(host::SysctlGuard::PARANOID, 2));
        }
        fs::set_permissions(&self.dir, Permissions::from_mode(0o777)).unwrap();
        // Replace the symlinks with copies: their targets may be in a folder closed to other users.
        if self.path("bin/recorder").is_symlink() {
            self.run("cp -L bin/recorder bin/faults .").succeeds();
            self.run("mv recorder faults bin").succeeds();
            self.run("chmod 755 bin bin/recorder bin/faults").succeeds();
        }
        let added: String = capabilities.iter().map(|name| format!(",+{name}")).collect();
        // setpriv keeps its own capabilities until it executes a program, so `env` is run first to
        // drop them.
        format!(
            "setpriv --reuid={USER} --regid={GROUP} --clear-groups \
             --inh-caps=-all{added} --ambient-caps=-all{added} env PATH={}:/usr/bin:/bin",
            self.path("bin").display()
        )
    }
}

/// `RECORDER_BIN`, or else the binary that cargo built beside the tests.
fn recorder() -> PathBuf {
    let sibling = || env::current_exe().unwrap().ancestors().nth(2).unwrap().join("recorder");
    let recorder = env::var_os("RECORDER_BIN").map_or_else(sibling, PathBuf::from);
    assert!(recorder.exists(), "{} is missing: run `cargo xtask test`", recorder.display());
    recorder
}
