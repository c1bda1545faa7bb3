//! Recordings that end badly: kills, hang-ups, full disks and failed starts.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use std::{fs, thread};

use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::process::{Running, Signal, wait_until};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::{assert_all_readers_count, samples_by_perf, samples_by_recorder, seeded, stats_of};
use crate::refusals::run_without_side_effects;

const MODES: [&str; 3] = ["", "-z", "--aggregate=10ms"];
/// The small ring keeps the recorder writing, so that kills fall between its writes.
const FLOOD: &str = "-e page-faults:u -c 1 -m 4 -- faults 100000000 0";

#[track_caller]
fn kill(recorder: Running) {
    recorder.signal(Signal::KILL);
    let outcome = recorder.wait();
    assert_eq!(outcome.status.signal(), Some(Signal::KILL.as_raw()), "{outcome:?}");
}

/// Kills a recording `delay` after its file has grown `growths` times. Returns the number of
/// samples in the file, on which recorder and perf must agree.
fn kill_and_read(sandbox: &Sandbox, perf: &str, mode: &str, growths: u8, delay: Duration) -> usize {
    let file = format!("{:?}.data", thread::current().id()).replace(['(', ')'], "");
    let size = || sandbox.path(&file).metadata().ok().map(|file| file.len());
    let recorder = sandbox.spawn(&format!("recorder record -o {file} {mode} {FLOOD}"));
    let mut last = None;
    for _ in 0..=growths {
        wait_until("the file grows", || size() > last || recorder.has_exited());
        last = size();
    }
    thread::sleep(delay);
    kill(recorder);
    let samples = samples_by_recorder(sandbox, &file);
    assert_eq!(samples_by_perf(sandbox, perf, &file), samples, "{perf} {mode} {delay:?}");
    fs::remove_file(sandbox.path(&file)).unwrap();
    samples
}

#[test]
fn two_hundred_kills_leave_files_that_perf_and_recorder_read_alike() {
    const LANES: usize = 4;
    let sandbox = sandbox!();
    let (perfs, mut random) = (sandbox.perfs(), seeded());
    if perfs.is_empty() {
        return;
    }
    let moment = |turn| (turn, random.u8(..3), Duration::from_micros(random.u64(..20_000)));
    let moments: Vec<(usize, _, _)> = (0..200).map(moment).collect();
    let run = |&(turn, growths, delay): &(usize, _, _)| {
        let (perf, mode) = (perfs[turn % perfs.len()], MODES[turn % MODES.len()]);
        (mode, kill_and_read(&sandbox, perf, mode, growths, delay))
    };
    let results: Vec<_> = thread::scope(|scope| {
        let lanes = moments.chunks(moments.len() / LANES);
        let lanes = lanes.map(|lane| scope.spawn(|| lane.iter().map(run).collect::<Vec<_>>()));
        Vec::from_iter(lanes).into_iter().flat_map(|lane| lane.join().unwrap()).collect()
    });
    for mode in MODES {
        let with_samples = results.iter().filter(|result| result.0 == mode && result.1 > 0).count();
        println!("`{mode}`: {with_samples} files had samples");
        assert!(with_samples >= 10, "`{mode}` was hardly tested");
    }
}

#[test]
fn a_killed_quiet_recording_has_its_samples_symbols_and_ledger() {
    let sandbox = sandbox!();
    for (file, mode) in [("plain", ""), ("compressed", "-z")] {
        let line = format!("recorder record -o {file} {mode} {KEEP_WANTED} -- faults -g 60 5000");
        let mut recorder = Gated::new(sandbox.spawn(&line));
        recorder.work();
        wait_until("the samples and the drops reach the file", || {
            let event = sandbox.path(file).exists().then(|| stats_of(&sandbox, file).only_event());
            event.is_some_and(|event| event.kept == 60 && event.filtered >= 5000)
        });
        kill(recorder.process);
        assert!(!stats_of(&sandbox, file).finished);
        assert_all_readers_count(&sandbox, file, 60);
        sandbox.run(&format!("recorder report -i {file}")).succeeds().says(&["60 samples were"]);
    }
}

#[test]
fn a_hang_up_finishes_the_file() {
    let sandbox = sandbox!();
    let line = format!("recorder record {KEEP_WANTED} -- faults -g 60 60");
    let mut recorder = Gated::new(sandbox.spawn(&line));
    recorder.work();
    recorder.process.signal_group(Signal::HUP);
    assert_eq!(recorder.process.wait().status.signal(), Some(Signal::HUP.as_raw()));
    assert!(sandbox.stats().finished);
    assert_all_readers_count(&sandbox, "perf.data", 60);
}

#[test]
fn a_full_disk_keeps_the_valid_prefix_and_is_named() {
    let sandbox = sandbox!();
    fs::create_dir(sandbox.path("small")).unwrap();
    for mode in ["", "-z"] {
        let script = format!(
            "mount -t tmpfs -o size=128k small small || exit 99; \
             recorder record -o small/out {mode} {FLOOD}; status=$?; cp small/out .; exit $status"
        );
        let outcome = sandbox.run(&format!("unshare --mount sh -c '{script}'"));
        outcome.exits_with(1).says(&["small/out", "No space left"]);
        let samples = samples_by_recorder(&sandbox, "out");
        assert!(samples > 100, "{samples}");
        for perf in sandbox.perfs() {
            assert_eq!(samples_by_perf(&sandbox, perf, "out"), samples);
        }
    }
}

#[test]
fn failed_starts_keep_the_recording_and_the_one_before() {
    let sandbox = sandbox!();
    fs::write(sandbox.path("broken"), "#!/no/such/interpreter\n").unwrap();
    fs::set_permissions(sandbox.path("broken"), fs::Permissions::from_mode(0o755)).unwrap();
    for mode in ["", "-z", "--overwrite", "--switch-output"] {
        for failure in ["-- ./broken", "-p 4194305", "--control fifo:absent -- touch started"] {
            let line = format!("recorder record -e page-faults {mode} {failure}");
            run_without_side_effects(&sandbox, &line).exits_with(1);
        }
    }
}

#[test]
fn a_start_on_a_full_disk_keeps_the_recording() {
    let sandbox = sandbox!();
    let script = "mkdir small; mount -t tmpfs -o size=64k small small || exit 99; cd small; \
        echo last > perf.data; echo older > perf.data.old; cat /dev/zero > rest 2> /dev/null; \
        recorder record -e page-faults -- echo started; echo $?; cat perf.data perf.data.old";
    let outcome = sandbox.run(&format!("unshare --mount sh -c '{script}'")).succeeds();
    assert_eq!(outcome.says(&["No space left"]).stdout, "1\nlast\nolder\n");
}

#[test]
fn no_ebpf_program_or_mount_outlives_a_killed_recorder() {
    let sandbox = sandbox!();
    let flags = "-e page-faults --filter 'sym == touch_wanted' -e sched:sched_process_exit";
    let mounts = |pid: u64| fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap();
    let script = format!("echo $$; read go; exec recorder record {flags} -- faults -g 1 1");
    fs::write(sandbox.path("script"), script).unwrap();
    let mut shell = sandbox.spawn("unshare --mount sh script");
    let pid = shell.read_line().parse().unwrap();
    let mounts_before = mounts(pid);
    shell.send_line();
    let recorder = Gated::new(shell);
    let ids = sandbox.run(&format!("sed -n 's/^prog_id://p' /proc/{pid}/fdinfo/*")).stdout;
    let ids = Vec::from_iter(ids.split_whitespace()).join(" ");
    let loaded = || sandbox.run(&format!("bpf_programs {ids}")).succeeds().stdout;
    assert_ne!(loaded(), "");
    // The workload outlives recorder, so any descriptor that it inherited would keep a program
    // loaded.
    recorder.process.signal(Signal::KILL);
    wait_until("the programs are unloaded", || loaded().is_empty());
    assert_eq!(mounts(recorder.tids[0]), mounts_before);
}

#[test]
fn a_command_that_is_still_held_ends_with_the_recorder() {
    let sandbox = sandbox!();
    // A full pipe stalls the set-up at its first write, which comes after the fork.
    sandbox.run("mkfifo out").succeeds();
    let mut options = fs::File::options();
    let pipe = options.read(true).write(true).open(sandbox.path("out")).unwrap();
    let capacity = rustix::pipe::fcntl_getpipe_size(&pipe).unwrap();
    rustix::io::write(&pipe, &vec![0; capacity]).unwrap();
    let recorder = sandbox.spawn("recorder record -e page-faults -o out -- touch started");
    let children = format!("/proc/{0}/task/{0}/children", recorder.pid());
    let child = || fs::read_to_string(&children).unwrap().trim().to_owned();
    wait_until("the command is forked", || !child().is_empty());
    let status = format!("/proc/{}/status", child());
    recorder.signal(Signal::KILL);
    wait_until("the command has gone", || {
        fs::read_to_string(&status).map_or(true, |status| status.contains("(zombie)"))
    });
    assert!(!sandbox.path("started").exists());
}
