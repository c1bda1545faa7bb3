//! Which local users get profiles when there is no token.

use std::fs;

use recorder_tests::agent::{Agent, Response};
use recorder_tests::host;
use recorder_tests::sandbox;
use recorder_tests::sandbox::{AS_USER, Sandbox, USER};

use super::*;

const PRIVATE_PATHS: [&str; 4] =
    ["/debug/pprof/profile?last=1", "/debug/pprof/offcpu", "/flamegraph", "/targets"];

fn status_for(user: u32, agent: &Agent) -> u16 {
    Response::read(agent.client.ask_as(user, PRIVATE_PATHS[0])).status
}

fn start(sandbox: &Sandbox, prefix: &str, flags: &str) -> Agent {
    Agent::of(sandbox.spawn(&format!("{prefix} recorder serve {flags} -- cat")))
}

#[test]
fn without_a_token_a_stranger_gets_only_the_metrics() {
    let sandbox = sandbox!(Paired);
    let flags = "--listen 127.0.0.1:0 -e cpu-clock --filter 'comm != secret_name'";
    let agent = start(&sandbox, "", flags);
    let get = |path| Response::read(agent.client.ask_as(USER, path));
    for path in PRIVATE_PATHS {
        get(path).refuses(403, "--allow-user 54321");
    }
    get("/").has_status(200);
    let metrics = get("/metrics").has_status(200).text();
    assert!(metrics.contains("fate=\"filtered\"") && !metrics.contains("secret"), "{metrics}");
    assert_eq!(status_for(0, &agent), 200);
    assert_eq!(agent.process.read_stderr().matches("user 54321 may not").count(), 1);
}

#[test]
fn the_agents_user_the_user_of_sudo_and_those_named_get_profiles() {
    let sandbox = sandbox!(Paired);
    let listen = "--listen 127.0.0.1:0";
    let flags = format!("{listen} --allow-user 7,daemon --allow-user 8");
    let agent = start(&sandbox, "env SUDO_UID=54321", &flags);
    let statuses = [USER, 1, 7, 8, 9].map(|user| status_for(user, &agent));
    assert_eq!(statuses, [200, 200, 200, 200, 403]);

    let agent = start(&sandbox, &sandbox.as_user(&["bpf", "perfmon", "sys_admin"]), listen);
    assert_eq!([USER, 0, 9].map(|user| status_for(user, &agent)), [200, 200, 403]);
}

#[test]
fn a_member_of_a_group_is_one_by_account_or_by_process() {
    let sandbox = sandbox!(Paired);
    let agent = start(&sandbox, "", "--listen 127.0.0.1:0 --allow-group daemon,54330");
    // On Debian, uid 1 is the user `daemon`, whose primary group is `daemon`.
    assert_eq!([1, 2].map(|user| status_for(user, &agent)), [200, 403]);
    if !sandbox.has_program("curl") {
        return;
    }
    let status = |user: &str| {
        let url = agent.client.url(&format!("{PROFILE}?last=1"));
        sandbox.run(&format!("{user} curl -qs -o /dev/null -w '%{{http_code}}' '{url}'")).stdout
    };
    let member = "setpriv --reuid=54321 --regid=54322 --groups=54330";
    let _other_process = sandbox.spawn(&format!("{member} cat"));
    let only_effective = "setpriv --reuid=54321 --rgid=54322 --egid=54330 --clear-groups";
    let by_real_group = "setpriv --reuid=54321 --regid=54330 --clear-groups";
    let statuses = [member, by_real_group, AS_USER, only_effective].map(status);
    assert_eq!(statuses, ["200\n", "200\n", "403\n", "403\n"]);
}

#[test]
fn the_owner_is_found_over_ipv6_too() {
    let sandbox = sandbox!(Paired);
    if !fs::read_to_string("/proc/net/if_inet6").is_ok_and(|it| it.contains(" lo")) {
        return host::not_applicable("needs IPv6 on loopback");
    }
    for address in ["[::1]:0", "[::ffff:127.0.0.1]:0"] {
        let agent = start(&sandbox, "", &format!("--listen '{address}'"));
        assert_eq!([0, USER].map(|user| status_for(user, &agent)), [200, 403], "{address}");
    }
}
