//! `--control`, which other tests also use to start a new part at a known point.

use std::fs::File;
use std::io::{Read, Write};

use recorder_tests::faults::{Gated, KEEP_WANTED, sorted_addresses, wanted_addresses};
use recorder_tests::process::{Outcome, wait_until};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

/// A recording of `bursts`, with its control FIFOs.
pub struct Controlled {
    pub recorder: Gated,
    commands: File,
    acks: File,
}

impl Controlled {
    pub fn start(sandbox: &Sandbox, flags: &str, pages: u64) -> Self {
        Self::start_on(sandbox, &format!("--control fifo:ctl,ack {flags}"), pages)
    }

    fn start_on(sandbox: &Sandbox, flags: &str, pages: u64) -> Self {
        Self::of_workload(sandbox, flags, &format!("bursts {pages}"))
    }

    /// Starts recording `workload`. `flags` must include `--control` with the FIFOs `ctl` and
    /// `ack`.
    pub fn of_workload(sandbox: &Sandbox, flags: &str, workload: &str) -> Self {
        sandbox.run("sh -c 'rm -f ctl ack; mkfifo ctl ack'").succeeds();
        let open = |name| File::options().read(true).write(true).open(sandbox.path(name)).unwrap();
        let (commands, acks) = (open("ctl"), open("ack"));
        let line = format!("recorder record {flags} -- {workload}");
        Self { recorder: Gated::new(sandbox.spawn(&line)), commands, acks }
    }

    /// Sends a command, and waits for its ack.
    #[track_caller]
    pub fn send(&mut self, command: &str) {
        self.commands.write_all(format!("{command}\n").as_bytes()).unwrap();
        wait_until(&format!("`{command}` is acknowledged"), || {
            let has_ended = self.recorder.process.has_exited();
            let has_come = rustix::io::ioctl_fionread(&self.acks).unwrap() > 0;
            assert!(has_come || !has_ended, "`{command}` got no ack");
            has_come
        });
        let mut ack = [0; 64];
        let len = self.acks.read(&mut ack).unwrap();
        assert_eq!(&ack[..len], b"ack\n\0");
    }

    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.recorder.process.finish().succeeds()
    }
}

#[test]
fn only_what_happens_while_enabled_is_recorded() {
    let sandbox = sandbox!(Paired);
    for channel in ["fifo:ctl,ack", "fd:7,8 7<ctl 8>ack"] {
        let flags = format!("{KEEP_WANTED} -D -1 --control {channel}");
        let mut run = Controlled::start_on(&sandbox, &flags, 10);
        for command in ["ping", "enable", "disable", "enable"] {
            run.send(command);
            run.recorder.work();
        }
        run.finish();
        let all = wanted_addresses(0..1, 40);
        let expected = [&all[10..20], &all[30..]].concat();
        assert_eq!(sorted_addresses(&sandbox.recording().samples), expected);
        sandbox.stats().only_event().assert_balanced();
        assert_eq!(sandbox.functions(), [("touch_wanted".to_owned(), 20)]);
    }
}

#[test]
fn stop_finishes_the_file_and_unknown_commands_do_not() {
    let sandbox = sandbox!(Paired);
    let mut run = Controlled::start(&sandbox, &format!("-q {KEEP_WANTED}"), 10);
    for command in ["evlist", "dance", &"x".repeat(10_000), "snapshot"] {
        run.send(command);
    }
    run.recorder.work();
    run.send("stop");
    let stats = sandbox.stats();
    assert!(stats.finished);
    assert_eq!(stats.only_event().kept, 10);
    run.recorder.process.wait().succeeds().says(&["page-faults\n", "`dance`", "no snapshot"]);
}

#[test]
fn a_snapshot_that_cannot_be_written_is_not_acknowledged() {
    for mode in ["--overwrite", "--switch-output"] {
        let sandbox = sandbox!(Paired);
        std::fs::create_dir(sandbox.path("out")).unwrap();
        let mut run =
            Controlled::start(&sandbox, &format!("{KEEP_WANTED} {mode} -o out/perf.data"), 10);
        run.recorder.work();
        run.send("snapshot");
        std::fs::remove_dir_all(sandbox.path("out")).unwrap();
        run.commands.write_all(b"snapshot\n").unwrap();
        run.recorder.process.wait().exits_with(1).says(&["cannot write out/perf.data"]);
        assert_eq!(rustix::io::ioctl_fionread(&run.acks).unwrap(), 0, "{mode}");
    }
}
