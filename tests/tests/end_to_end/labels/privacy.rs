//! Who gets to see the memory that labels copy.

use recorder_tests::agent::{Agent, Response};
use recorder_tests::browser::Browser;
use recorder_tests::sandbox::{AS_USER, USER};

use super::*;

#[test]
fn a_user_gets_labels_only_from_processes_that_they_could_read() {
    let sandbox = sandbox!(Paired);
    sandbox.open_to_all(&["labelled"]);
    let user = sandbox.as_user(&["bpf", "perfmon", "sys_admin"]);
    let mut own = waiting(&sandbox, &format!("{AS_USER} env ./labelled"));
    let mut of_root = waiting(&sandbox, "./labelled");
    let flags = format!("{KEEP_WANTED} {QUERY} --label cmdline -p {},{}", own.pid(), of_root.pid());
    let mut recorder =
        sandbox.spawn(&format!("{user} recorder record {flags} -- sh -c 'echo; cat'"));
    recorder.read_line();
    for process in [&mut own, &mut of_root] {
        process.send_line();
        process.read_line();
    }
    recorder.finish().succeeds().says(&["CAP_SYS_PTRACE"]);
    let of = |label, process: &Running| {
        totals(&sandbox, label, &format!("--filter 'pid == {}'", process.pid()), "samples")
    };
    assert_eq!(of("q", &own), faults_by_query());
    for label in ["q", "cmdline"] {
        assert_eq!(of(label, &of_root), counts([UNKNOWN], &[72]));
    }
}

#[test]
fn serve_gives_labels_to_root_and_none_to_a_user_who_is_only_allowed_profiles() {
    let sandbox = sandbox!(Paired);
    let mut process = waiting(&sandbox, "labelled");
    let flags = format!(
        "{} {QUERY} --allow-user {USER} -p {}",
        KEEP_WANTED.replace(" -d", ""),
        process.pid()
    );
    let agent =
        Agent::of(sandbox.spawn(&format!("recorder serve --listen 127.0.0.1:0 {flags} -- cat")));
    process.send_line();
    process.read_line();
    let get = |user, path: &str| Response::read(agent.client.ask_as(user, path));
    let by_query = |user| {
        let mut found = Counts::new();
        for stack in get(user, "/debug/pprof/profile?last=60").profile().stacks() {
            *found.entry(stack.labels.get("q").cloned().unwrap_or_default()).or_default() +=
                stack.samples;
        }
        found
    };
    assert_eq!(by_query(0), faults(SHAPES.into_iter().chain(["", "[unknown]"])));
    assert_eq!(by_query(USER), counts([""], &[72]));
    get(0, "/flamegraph?last=60&by=q").has_status(200);
    for (user, has_labels) in [(0, true), (USER, false)] {
        fs::write(sandbox.path("page.html"), get(user, "/flamegraph").has_status(200).body)
            .unwrap();
        if let Some(page) = Browser::open(&sandbox, "page.html") {
            assert_eq!(page.text("JSON.stringify(facts)").contains("UPDATE"), has_labels);
        }
    }
    for parameter in ["by=q", "filter=label.q%3D%3Dx"] {
        get(USER, &format!("/flamegraph?last=60&{parameter}")).refuses(400, "labels are copied");
    }
    get(0, "/debug/pprof/profile?last=60&label=k%3Dkind").refuses(400, "label");
}
