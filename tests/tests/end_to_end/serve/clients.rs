//! Clients that are mistaken, many or slow.

use std::fs;
use std::io::Write;
use std::net::{Shutdown, TcpListener};

use recorder_tests::agent::{Agent, Client, Response};
use recorder_tests::faults::{Gated, paced_times};
use recorder_tests::process::wait_until;
use recorder_tests::sandbox;

use super::*;

#[test]
fn a_bad_start_is_refused_before_the_command_runs() {
    let sandbox = sandbox!(Paired);
    fs::write(sandbox.path("short"), "secret\n").unwrap();
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = format!("--listen {}", holder.local_addr().unwrap());
    let cases = [
        // 192.0.2.1 is reserved for documentation, so no interface has it.
        ("--listen 192.0.2.1:6464", 1, "add --token-file"),
        ("--listen :6464", 2, "an IP address and a port"),
        ("--listen 127.0.0.1:0 --token-file short", 1, "16 to 1024"),
        ("--listen 127.0.0.1:0 --token-file absent", 1, "--token-file absent"),
        ("--listen 127.0.0.1:0 --filter 'com == a'", 1, "did you mean `comm`"),
        ("--allow-user no-such-user", 2, "no such user"),
        ("--allow-group no-such-group", 2, "no such group"),
        ("--allow-user 7 --token-file short", 2, "cannot be used with"),
        ("--window-size 10K", 2, "from 1M"),
        (&taken, 1, "choose another with --listen"),
    ];
    for (flags, status, cause) in cases {
        sandbox
            .run(&format!("recorder serve {flags} -- touch ran"))
            .exits_with(status)
            .says(&[cause]);
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn bad_requests_get_their_causes() {
    let sandbox = sandbox!(Paired);
    let Agent { client, process: _process } = Agent::start(&sandbox, "--window 1m -- cat");
    let cases = [
        ("/debug/pprof/goroutine", 404, "/debug/pprof/profile"),
        ("/debug/pprof/heap", 400, "start with --heap"),
        ("/../../etc/passwd", 404, "no such path"),
        ("/debug/pprof/profile?seconds=61", 400, "longer than the window"),
        ("/debug/pprof/profile?seconds=ten", 400, "above 0"),
        ("/debug/pprof/profile?filter=%1b[2J", 400, "bad filter"),
        ("/debug/pprof/profile?filter=ip>1", 400, "needs a token"),
        ("/debug/pprof/profile?service=nginx", 400, "/targets lists them"),
        ("/targets?service=other", 400, "takes no parameter"),
        ("/debug/pprof/offcpu", 400, "--off-cpu"),
        ("/flamegraph?%1b=1", 400, r"unknown parameter `\x1b`"),
    ];
    cases.into_iter().for_each(|(path, status, cause)| client.get(path).refuses(status, cause));
    let raw = |request: &str| Response::read(client.send(request.as_bytes()));
    raw("GET /metrics HTTP/1.1\r\nHost: rebound.example\r\n\r\n").refuses(403, "Host header");
    raw("POST /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").refuses(405, "use GET");
    raw("\x16\x03\x01 hello\r\n\r\n").has_status(400);
    raw(&format!("GET / HTTP/1.1\r\nX: {}", "x".repeat(70_000))).has_status(431);
    assert!(client.get("/").has_status(200).text().contains("/flamegraph"));
}

#[test]
fn with_a_token_every_path_needs_it() {
    let sandbox = sandbox!(Paired);
    sandbox.run("sh -c 'umask 77; echo 0123456789abcdef > token'").succeeds();
    let agent = Agent::start(&sandbox, "--token-file token -- cat");
    let bearing = |token| Client {
        headers: format!("Authorization: Bearer {token}\r\n"),
        ..agent.client.clone()
    };
    for path in ["/", "/metrics", "/targets", "/debug/pprof/profile?last=1&filter=ip>1"] {
        agent.client.get(path).refuses(401, "the token is missing");
        bearing("0123456789abcdeF").get(path).refuses(401, "the token is wrong");
        bearing("0123456789abcdef").get(path).has_status(200);
    }
    assert!(!agent.process.finish().succeeds().stderr.contains("warning"));
}

#[test]
fn crowds_and_stalls_cost_no_sample_and_hold_nobody_up() {
    let sandbox = sandbox!(Paired);
    let mut workload = Gated::new(sandbox.spawn("paced_faults"));
    let agent = Agent::start(&sandbox, &format!("{WANTED_FAULTS} -p {}", workload.tids[0]));
    let client = &agent.client;
    let ask = |count, query: &str| {
        Vec::from_iter((0..count).map(|_| client.ask(&format!("{PROFILE}?{query}"))))
    };
    let silent = Vec::from_iter((0..300).map(|_| client.send(b"GET /metrics HTT")));
    workload.process.send_line();
    let deaf = Vec::from_iter((0..10).map(|_| client.ask("/flamegraph?seconds=0.2")));
    for stream in ask(100, "seconds=0.3") {
        let [kept, _, lost] = Response::read(stream).ledger();
        assert!(kept > 0 && lost == 0);
    }
    let pages = paced_times(&mut workload.process).len() as u64;

    let last = || client.get(&format!("{PROFILE}?last=1m"));
    let patient = ask(512, "seconds=600");
    wait_until("there is no room", || last().status == 429);
    last().refuses(429, "512 profiles");
    assert_eq!(client.metric(r#"recorder_samples_total{event="page-faults",fate="lost"}"#), 0.0);
    drop((patient, deaf));
    wait_until("those who left have made room", || last().status == 200);
    assert_eq!(last().ledger()[0], pages);
    assert!(silent.into_iter().all(|stream| Response::read(stream).status != 200));
}

#[test]
fn clients_that_leave_give_their_places_back_whatever_they_sent_last() {
    let sandbox = sandbox!(Paired);
    let Agent { client, process: _process } = Agent::start(&sandbox, "-- cat");
    let status = || client.get(&format!("{PROFILE}?last=1")).status;
    for last_words in ["\r\n", "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", &"x".repeat(20_000)] {
        let mut streams =
            Vec::from_iter((0..512).map(|_| client.ask(&format!("{PROFILE}?seconds=900"))));
        wait_until("there is no room", || status() == 429);
        streams.iter_mut().for_each(|stream| stream.write_all(last_words.as_bytes()).unwrap());
        assert_eq!(status(), 429, "they are still there");
        drop(streams);
        wait_until("those who left have made room", || status() == 200);
    }
    let stream = client.send(b"\r\nGET /metrics HTTP/1.0\n\n\r\n");
    stream.shutdown(Shutdown::Write).unwrap();
    Response::read(stream).has_status(200);
}

#[test]
fn a_token_and_a_filter_are_read_as_editors_save_them() {
    let sandbox = sandbox!(Paired);
    let as_utf8 = |text: &str| format!("\u{feff}{text}").into_bytes();
    let as_utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for encode in [as_utf8, as_utf16] {
        fs::write(sandbox.path("token"), encode("0123456789abcdef\r\n")).unwrap();
        fs::write(sandbox.path("filter"), encode("# workers\rcomm == worker\r")).unwrap();
        let agent = Agent::start(&sandbox, "--token-file token --filter-file filter -- cat");
        let headers = "Authorization: Bearer 0123456789abcdef\r\n".into();
        let profile =
            Client { headers, ..agent.client }.get(&format!("{PROFILE}?last=1")).profile();
        assert!(profile.comments()[0].ends_with("filter comm == worker"));
    }
}
