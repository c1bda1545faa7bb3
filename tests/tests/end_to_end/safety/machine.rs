//! Unusual hosts. These tests change the kernel's state, so they run only in `cargo xtask vm`.

use std::env;

use recorder_tests::agent::Agent;
use recorder_tests::faults::{Gated, KEEP_WANTED};
use recorder_tests::host::SysctlGuard;
use recorder_tests::process::wait_until;
use recorder_tests::{host, sandbox};

use super::doctor::remedy;
use super::stats_of;
use crate::refusals::assert_refused;

const SECOND_CPU: &str = "/sys/devices/system/cpu/cpu1/online";

macro_rules! disposable_sandbox {
    () => {{
        if env::var_os("RECORDER_DISPOSABLE_VM").is_none() {
            return host::not_applicable("changes the kernel's settings: run `cargo xtask vm`");
        }
        sandbox!()
    }};
}

#[test]
fn an_offline_cpu_is_left_out() {
    let sandbox = disposable_sandbox!();
    let _offline = SysctlGuard::new(SECOND_CPU, 0);
    for target in ["", "-a"] {
        let recording = sandbox.record(&format!("{KEEP_WANTED} {target} -- faults -t 1 50 50"));
        assert_eq!(recording.samples.len(), 100);
    }
    assert_refused(&sandbox, "", "-e page-faults -C 1", &["CPU 1"]);
}

#[test]
fn a_cpu_that_goes_offline_keeps_its_samples_and_is_reported() {
    let sandbox = disposable_sandbox!();
    for target in ["", "-a"] {
        let line = format!("recorder record {KEEP_WANTED} {target} -- taskset -c 1 bursts 50");
        let mut recorder = Gated::new(sandbox.spawn(&line));
        recorder.work();
        let _offline = SysctlGuard::new(SECOND_CPU, 0);
        recorder.work();
        recorder.process.finish().succeeds().says(&["offline"]);
        let event = sandbox.stats().only_event();
        assert_eq!(event.kept, 100, "{target}");
        if target.is_empty() {
            event.assert_balanced();
        }
        let report = sandbox.run("recorder report --sort comm").succeeds();
        assert!((report.stdout + &report.stderr).contains("offline"));
    }
}

#[test]
fn a_cpu_that_comes_online_is_reported() {
    let sandbox = disposable_sandbox!();
    let offline = SysctlGuard::new(SECOND_CPU, 0);
    let recorder = sandbox.attach(KEEP_WANTED);
    drop(offline);
    recorder.finish().succeeds().says(&["came online"]);
}

#[test]
fn serve_samples_the_cpus_that_come_and_come_back() {
    let sandbox = disposable_sandbox!();
    let offline = SysctlGuard::new(SECOND_CPU, 0);
    let mut workload = Gated::new(sandbox.spawn("bursts 50"));
    let filter = "--filter 'sym == touch_wanted'";
    let agents = ["-a".into(), format!("-p {}", workload.tids[0])]
        .map(|target| Agent::start(&sandbox, &format!("-e page-faults -c 1 {filter} {target}")));
    workload.work();
    let mut expected = [0.0; 2];
    let mut work_on_second_cpu = |total: u64| {
        for (agent, restarts) in agents.iter().zip(&mut expected) {
            wait_until("it starts again", || {
                agent.client.metric("recorder_restarts_total") > *restarts
            });
            // This request needs a mark, which `serve` sets only once it is sampling again.
            wait_until("it samples", || {
                agent.client.get("/debug/pprof/profile?seconds=2.5").status == 200
            });
            *restarts = agent.client.metric("recorder_restarts_total");
        }
        sandbox.run(&format!("taskset -p -c 1 {}", workload.tids[0])).succeeds();
        workload.work();
        for agent in &agents {
            let text = agent.client.get("/debug/pprof/profile?last=15m").decompressed_text();
            assert!(
                text.contains(&format!(" {total} samples kept")) && text.contains("came online"),
                "{text}"
            );
        }
    };
    drop(offline);
    work_on_second_cpu(100);
    drop(SysctlGuard::new(SECOND_CPU, 0));
    work_on_second_cpu(150);
}

#[test]
fn each_paranoia_level_allows_what_the_manual_says() {
    let sandbox = disposable_sandbox!();
    let user = sandbox.as_user(&[]);
    for level in -1..=3 {
        let _level = SysctlGuard::new(SysctlGuard::PARANOID, level);
        let doctor = sandbox.run(&format!("{user} recorder doctor")).exits_with((level > 2).into());
        for (highest, ability, flags) in [
            (2, "your own commands", "-e page-faults:u"),
            (1, "sample the kernel", "-e page-faults:k"),
            (0, "whole CPUs", "-e page-faults:u -a"),
        ] {
            if level <= highest {
                assert_eq!(remedy(&doctor, ability), None, "at {level}");
                sandbox.run(&format!("{user} recorder record {flags} -c 1 -- true")).succeeds();
                assert!(!sandbox.recording().samples.is_empty(), "{flags} at {level}");
            } else {
                let setting = "sysctl kernel.perf_event_paranoid=";
                assert!(remedy(&doctor, ability).unwrap().contains(setting), "{doctor:?}");
                assert_refused(&sandbox, &user, flags, &[setting]);
            }
        }
    }
}

#[test]
fn hidden_kernel_addresses_cost_only_the_kernels_names() {
    let sandbox = disposable_sandbox!();
    let _hidden = SysctlGuard::new("/proc/sys/kernel/kptr_restrict", 2);
    let line = "recorder record -e page-faults -c 1 -- faults 500 0";
    sandbox.run(line).succeeds().says(&["kptr_restrict"]);
    assert_eq!(sandbox.functions()[0], ("touch_wanted".to_owned(), 500));
    let doctor = sandbox.run("recorder doctor").succeeds();
    assert!(remedy(&doctor, "kernel functions").unwrap().contains("kptr_restrict=0"));
}

#[test]
fn without_btf_filters_stay_exact_or_are_refused() {
    let sandbox = disposable_sandbox!();
    let hide = "mount -t tmpfs none /sys/kernel/btf && exec \"$@\"";
    let hidden = format!("unshare --mount sh -c '{hide}' sh");
    for flags in [KEEP_WANTED, "-e page-faults -c 1 --filter 'sym == touch_wanted'"] {
        sandbox.run(&format!("{hidden} recorder record {flags} -- faults 50 50")).succeeds();
        let event = stats_of(&sandbox, "perf.data").only_event();
        event.assert_balanced();
        assert_eq!(event.kept, 50);
    }
    assert_refused(&sandbox, &hidden, "-e page-faults --filter 'time > 0'", &["BTF"]);
    let doctor = sandbox.run(&format!("{hidden} recorder doctor")).succeeds();
    assert!(remedy(&doctor, "filter by time").unwrap().contains("BTF"));
}
