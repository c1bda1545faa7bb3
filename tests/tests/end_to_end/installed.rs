//! The .deb on Debian as it is installed, with its own kernel settings and systemd. These tests run
//! in `cargo xtask vm --kernel debian`.

use std::fs;

use recorder_tests::agent::Agent;
use recorder_tests::host::{self, SysctlGuard};
use recorder_tests::pprof::Profile;
use recorder_tests::process::wait_until;
use recorder_tests::sandbox::{AS_USER, Sandbox};
use recorder_tests::{docs, sandbox};

use crate::safety::doctor::remedy;

macro_rules! installed_sandbox {
    () => {{
        if std::env::var_os("RECORDER_INSTALLED").is_none() {
            return host::not_applicable("needs Debian with systemd: run `cargo xtask vm`");
        }
        assert_eq!(host::paranoid_level(), 3);
        sandbox!()
    }};
}

#[track_caller]
fn shell(sandbox: &Sandbox, script: &str) -> String {
    sandbox.run_script("sh -e", script).succeeds().stdout
}

/// Runs a shell command when dropped, to restore the host to its freshly installed state.
struct Undo<'a>(&'a Sandbox, &'static str);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        self.0.run(&format!("sh -c '{}'", self.1));
    }
}

const STOP_SERVICES: &str =
    "systemctl disable --now recorder; systemctl stop shop; rm /etc/default/recorder";

fn main_pid(sandbox: &Sandbox) -> String {
    shell(sandbox, "systemctl show --value -p MainPID recorder").trim().into()
}

#[test]
fn the_documented_commands_give_a_service_with_named_stacks() {
    let sandbox = installed_sandbox!();
    let _undo = Undo(&sandbox, STOP_SERVICES);
    shell(
        &sandbox,
        "install bin/shares /opt; systemd-run --unit shop -p DynamicUser=yes /opt/shares",
    );
    let _in_kernel = sandbox.spawn("dd if=/dev/zero of=/dev/null");
    let commands = docs::block(docs::SERVE, "As a service", "sh");
    shell(&sandbox, commands);
    let fetched = || Profile::parse(&fs::read(sandbox.path("host.pb.gz")).unwrap());
    let profile = fetched();
    assert!(profile.under(&["__libc_start_main", "main", "sixty", "burn"]) > 0, "{profile:?}");
    assert!(profile.under(&["read", "ksys_read"]) > 0, "{profile:?}");
    let curl = r#"curl -fsS -u "me:$(cat /etc/recorder-token)""#;
    let targets = shell(&sandbox, &format!("{curl} http://localhost:6464/targets"));
    assert!(targets.contains(r#""systemd_unit": "shop.service""#), "{targets}");

    let pid = main_pid(&sandbox);
    let sets =
        shell(&sandbox, &format!("grep -hE '^Cap(Prm|Eff|Inh|Amb)' /proc/{pid}/task/*/status"));
    assert!(sets.lines().count() >= 16, "{sets}");
    assert!(!sets.lines().any(|line| host::has_sys_admin(&line[8..])), "{sets}");
    assert_ne!(shell(&sandbox, &format!("ps -o uid= -p {pid}")).trim(), "0");
    let journal = shell(&sandbox, "journalctl -u recorder -o cat");
    assert!(journal.contains("serving profiles") && !journal.contains("warning"), "{journal}");
    assert_eq!(host::paranoid_level(), 3);

    shell(&sandbox, "systemctl reload recorder");
    shell(&sandbox, commands.lines().last().unwrap());
    assert_eq!(main_pid(&sandbox), pid);

    // Without CAP_SYS_ADMIN the service cannot open events on a CPU that comes back online, so
    // systemd restarts it.
    drop(SysctlGuard::new("/sys/devices/system/cpu/cpu1/online", 0));
    wait_until("it has started again", || ![&pid, "0"].contains(&&*main_pid(&sandbox)));
    shell(&sandbox, "taskset -p -c 1 $(systemctl show --value -p MainPID shop)");
    shell(&sandbox, commands.lines().last().unwrap());
    assert!(fetched().under(&["main", "burn"]) > 0);
}

#[test]
fn without_a_token_the_service_answers_root_and_the_users_that_are_named() {
    let sandbox = installed_sandbox!();
    let _undo = Undo(&sandbox, STOP_SERVICES);
    let status = |user: &str| {
        let url = "http://localhost:6464/debug/pprof/profile?last=1";
        let curl = "curl -s --retry 10 --retry-connrefused -o /dev/null -w '%{http_code}'";
        shell(&sandbox, &format!("sudo -u {user} {curl} {url}")).trim().to_owned()
    };
    shell(&sandbox, "systemctl start recorder");
    assert_eq!(["root", "www-data"].map(status), ["200", "403"]);
    let flags = "RECORDER_FLAGS=\"--allow-user www-data --allow-group mail\"\n";
    fs::write("/etc/default/recorder", flags).unwrap();
    shell(&sandbox, "systemctl restart recorder");
    assert_eq!(["www-data", "mail", "nobody"].map(status), ["200", "200", "403"]);
}

#[test]
fn the_advice_to_use_setcap_works() {
    let sandbox = installed_sandbox!();
    let _undo = Undo(&sandbox, "setcap -r /usr/bin/recorder; chmod 755 /usr/bin/recorder");
    sandbox.open_to_all(&["faults", "shares"]);
    sandbox.run("chown 54321 .").succeeds();
    let user = format!("{AS_USER} env PATH=/usr/bin");
    let record = format!(
        "{user} recorder record -e page-faults -c 1 --call-graph dwarf --filter 'sym == touch_wanted' \
         -- ./faults 50 50"
    );
    let refusal = sandbox.run(&record).exits_with(1).stderr;
    let advice = &refusal[refusal.find("sudo setcap").expect(&refusal)..];
    shell(&sandbox, advice.split_inclusive("/usr/bin/recorder").next().unwrap());
    sandbox.run(&record).succeeds();
    assert_eq!(sandbox.functions(), [("touch_wanted".to_owned(), 50)]);

    // The commands in the docs grant the capabilities only to the members of a group.
    shell(&sandbox, "setcap -r /usr/bin/recorder");
    shell(
        &sandbox,
        &format!("PATH=/usr/sbin:/usr/bin\n{}", docs::block(docs::RECORDING, "Privileges", "sh")),
    );
    sandbox.run(&record).exits_with(126);
    let user = user.replace("--clear-groups", "--groups=adm");
    let doctor = sandbox.run(&format!("{user} recorder doctor")).succeeds();
    for ability in ["name kernel functions", "whole CPUs", "copy whole stacks", "record waits"] {
        assert_eq!(remedy(&doctor, ability), None);
    }
    let line = format!("{user} recorder serve -F 99 --listen 127.0.0.1:0 -- ./shares");
    let agent = Agent::of(sandbox.spawn(&line));
    let profile = agent.client.get("/debug/pprof/profile?seconds=3").profile();
    assert!(profile.under(&["main", "sixty", "burn"]) > 0, "{profile:?}");
    let held = agent.process.thread_status("CapPrm");
    assert!(!held.iter().any(|set| host::has_sys_admin(set)), "{held:?}");
}
