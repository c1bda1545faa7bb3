//! `recorder script`

use recorder_tests::sandbox;

use super::builder::*;
use super::shell;

#[test]
fn fields_and_side_band_lines_equal_perfs() {
    let sandbox = sandbox!();
    if !sandbox.has_perf("perf-6.12") {
        return;
    }
    let registers = if cfg!(target_arch = "x86_64") { "ax,sp" } else { "x0,sp" };
    let record = format!(
        "perf-6.12 record -o perf.data --no-bpf-event -e page-faults:u -e minor-faults:u -c 1 -d \
         --sample-cpu --switch-events --user-regs={registers} --intr-regs={registers}"
    );
    for stacks in ["", "-g"] {
        shell(&sandbox, &format!("{record} {stacks} -- sh -c 'faults 5 5; sleep 0.01'"));
        for flags in [
            "",
            "--ns",
            "-F comm,pid,tid,cpu,time,event",
            "-F tid,ip,sym,symoff,dso",
            "-F tid,addr",
            "-F tid,uregs",
            "-F tid,iregs",
            "-F +pid",
            "-F -time",
            "--show-task-events",
            "--show-mmap-events",
            "--show-switch-events",
        ] {
            let script = format!("script --no-inline {flags}");
            let ours = sandbox.run(&format!("recorder {script}")).succeeds().stdout;
            let theirs = sandbox.run(&format!("perf-6.12 {script}")).succeeds().stdout;
            let difference = ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs);
            assert_eq!(difference, None, "{stacks} {flags}");
            assert_eq!(ours.len(), theirs.len(), "{stacks} {flags}");
        }
    }
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let sandbox = sandbox!();
    let mut recording = Recording::default().with_names(&sandbox);
    (1..50_000).for_each(|time| recording.sample(Sample::at(time, &[0x10_0000 + time])));
    recording.save(&sandbox);
    for command in ["script", "script --json", "report"] {
        let outcome = shell(&sandbox, &format!("recorder {command} {NAMES} | head -n 1"));
        assert_eq!((outcome.stdout.lines().count(), outcome.stderr.as_str()), (1, ""), "{command}");
    }
}
