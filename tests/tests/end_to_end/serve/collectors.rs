//! pprof, Prometheus and systemd.

use std::fs;
use std::net::TcpListener;

use recorder_tests::agent::Agent;
use recorder_tests::cgroup::Cgroup;
use recorder_tests::process::{Running, wait_until};
use recorder_tests::sandbox::Sandbox;
use recorder_tests::{host, sandbox};
use serde_json::Value;

use super::*;

const UNIT: &str = include_str!("../../../../xtask/recorder.service");
const TOKEN: &str = "0123456789abcdef0123";

/// Starts Prometheus with one scrape job. Returns the process and its address.
fn start_prometheus(sandbox: &Sandbox, job: &str) -> (Running, String) {
    fs::write(sandbox.path("prometheus.yml"), format!("scrape_configs: [{{{job}}}]")).unwrap();
    let host = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let flags = format!(
        "--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={host}"
    );
    (sandbox.spawn(&format!("prometheus {flags}")), host)
}

#[test]
fn pprof_fetches_the_known_shares_with_their_labels() {
    let sandbox = sandbox!();
    let (pod, container) = ("0c9d1a2b-3e4f-4a5b-8c6d-7e8f9a0b1c2d", "5a".repeat(32));
    let unit = format!("pod{pod}.slice:cri-containerd:{container}.scope");
    let Some(cgroup) = Cgroup::create(&unit).filter(|_| sandbox.has_program("go")) else { return };
    fs::write(sandbox.path("token"), format!("{TOKEN}\n")).unwrap();
    let agent = Agent::start(&sandbox, "-F 997 --token-file token");
    let mut workload = sandbox.spawn("shares");
    workload.read_line();
    cgroup.add(workload.pid().into());
    let url = agent.client.url("").replace("//", &format!("//me:{TOKEN}@"));
    let fetched =
        sandbox.run(&format!("go tool pprof -proto -output got -seconds 2 {url}")).succeeds();
    assert!(!fetched.stderr.contains("ymboliz"), "{fetched:?}");
    sandbox
        .run(&format!("go tool pprof {url}{PROFILE}?last=1y"))
        .exits_with(1)
        .says(&["give `last` a time"]);
    drop(workload);

    let show = |flags: &str| sandbox.run(&format!("go tool pprof {flags} got")).succeeds().stdout;
    let top = show(&format!("-top -cum -relative_percentages -tagfocus container_id={container}"));
    assert!(top.contains("Type: cpu") && top.contains("Duration: 2"), "{top}");
    for (function, share) in [("main", 100.0), ("sixty", 60.0), ("thirty", 30.0), ("ten", 10.0)] {
        let row = top.lines().find(|row| row.ends_with(&format!(" {function}"))).expect(&top);
        let found: f64 =
            row.split_whitespace().nth(4).unwrap().trim_end_matches('%').parse().unwrap();
        assert!((found - share).abs() < 5.0, "{top}");
    }
    let raw = show("-raw");
    let labels = format!(
        "container_id:[{container}] pod_id:[{pod}] process_name:[shares] systemd_unit:[{}]",
        cgroup.name
    );
    assert!(raw.contains(&labels) && raw.contains("samples/count cpu/nanoseconds"), "{raw}");
    assert!(raw.contains("samples kept, 0 filtered, 0 lost") && !raw.contains("0xffff"), "{raw}");
    wait_until("the cgroup is empty", || fs::remove_dir(&cgroup.dir).is_ok());
}

#[test]
fn prometheus_scrapes_the_ledger() {
    let sandbox = sandbox!();
    if !sandbox.has_program("promtool") {
        return;
    }
    let agent =
        Agent::start(&sandbox, &format!("{WANTED_FAULTS} --off-cpu --filter 'wait > 1s' -a"));
    sandbox.run("faults 123 1").succeeds();
    agent.client.get("/none").has_status(404);
    fs::write(sandbox.path("page"), agent.client.get("/metrics").has_status(200).body).unwrap();
    let checked = sandbox.run("sh -c 'promtool check metrics < page'").succeeds();
    assert_eq!(checked.stdout + &checked.stderr, "");

    let job = format!(
        "job_name: recorder, scrape_interval: 200ms, static_configs: [targets: ['{}']]",
        agent.client.host
    );
    let (_server, host) = start_prometheus(&sandbox, &job);
    let query = r#"recorder_samples_total{event="page-faults",fate="kept"} and on() process_cpu_seconds_total > 0"#;
    wait_until("Prometheus has the samples", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        sandbox
            .run(&format!("promtool query instant http://{host} '{query}'"))
            .stdout
            .contains("=> 123 @")
    });
}

#[test]
fn prometheus_discovers_each_service() {
    let sandbox = sandbox!();
    let cgroup = Cgroup::create("shop.service").filter(|_| sandbox.has_program("prometheus"));
    let Some(cgroup) = cgroup else { return };
    fs::write(sandbox.path("token"), TOKEN).unwrap();
    let agent = Agent::start(&sandbox, "--token-file token");
    let workload = sandbox.spawn("shares");
    cgroup.add(workload.pid().into());
    // Prometheus's service discovery has no default for the authorization type.
    let token = "authorization: {type: Bearer, credentials_file: token}";
    let discovery =
        format!("url: '{}', refresh_interval: 1s, {token}", agent.client.url("/targets"));
    let job =
        format!("job_name: recorder, metrics_path: {PROFILE}, http_sd_configs: [{{{discovery}}}]");
    let (_server, host) = start_prometheus(&sandbox, &job);
    let mut found = None;
    wait_until("Prometheus has the target", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let answer =
            ureq::get(format!("http://{host}/api/v1/targets")).config().proxy(None).build();
        let Ok(answer) = answer.call() else { return false };
        let answer: Value = serde_json::from_reader(answer.into_body().into_reader()).unwrap();
        let mut targets = answer["data"]["activeTargets"].as_array().unwrap().iter();
        found = targets.find(|it| it["labels"]["systemd_unit"] == *cgroup.name).cloned();
        found.is_some()
    });
    let target = found.unwrap();
    let url = agent.client.url(&format!("{PROFILE}?service={}", cgroup.name));
    assert_eq!(target["scrapeUrl"], url);
    assert_eq!(target["labels"]["service_name"], cgroup.name.trim_end_matches(".service"));
    drop(workload);
    wait_until("the cgroup is empty", || fs::remove_dir(&cgroup.dir).is_ok());
}

#[test]
fn the_unit_is_valid_and_its_capabilities_name_the_code_of_other_users() {
    let sandbox = sandbox!();
    let granted = UNIT.lines().find_map(|line| line.strip_prefix("AmbientCapabilities=")).unwrap();
    let granted = granted.replace("CAP_", "").to_lowercase();
    let user = sandbox.as_user(&Vec::from_iter(granted.split(' ')));
    // Only root may enter the workload's directory, and its binary is deleted.
    sandbox.run("sh -c 'mkdir -m 700 closed; cp -L bin/shares closed'").succeeds();
    let mut workload = sandbox.spawn("closed/shares");
    workload.read_line();
    fs::remove_file(sandbox.path("closed/shares")).unwrap();
    let _in_kernel = sandbox.spawn("dd if=/dev/zero of=/dev/null");
    let agent =
        Agent::of(sandbox.spawn(&format!("{user} recorder serve -F 499 --listen 127.0.0.1:0")));
    let text = agent.client.get(&format!("{PROFILE}?seconds=1")).decompressed_text();
    assert!(
        ["sixty", "__libc_start_main", "ksys_read"].iter().all(|it| text.contains(it)),
        "{text}"
    );
    let held = agent.process.thread_status("CapPrm");
    assert!(held.len() >= 4 && !held.iter().any(|set| host::has_sys_admin(set)), "{held:?}");
    assert!(!agent.stop().stderr.contains("warning"));

    if sandbox.has_program("systemd-analyze") {
        let program = sandbox.path("bin/recorder");
        fs::write(
            sandbox.path("recorder.service"),
            UNIT.replace("/usr/bin/recorder", program.to_str().unwrap()),
        )
        .unwrap();
        let verified = sandbox.run("systemd-analyze verify --man=no ./recorder.service").succeeds();
        assert!(!verified.stderr.contains("recorder.service"), "{verified:?}");
    }
}
