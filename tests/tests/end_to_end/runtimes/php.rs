//! PHP, already running.

use std::io::Write;
use std::os::unix::net::UnixStream;

use recorder_tests::process::{Signal, wait_until};
use recorder_tests::sandbox;

use super::*;

const SOURCE: &str = include_str!("../../../programs/rounds.php");

fn phps(sandbox: &Sandbox) -> Vec<String> {
    write(sandbox, "rounds.php", SOURCE);
    versions(sandbox, "php8.2", "php", "bin/php")
}

#[test]
fn functions_get_their_shares_and_whole_stacks() {
    let sandbox = sandbox!(Paired);
    for php in phps(&sandbox) {
        for scene in ["", "fiber"] {
            let process = start(&sandbox, &format!("{php} -n rounds.php {scene}"));
            let stacks = assert_rounds(&sandbox, process.pid(), SOURCE, &format!("{php} {scene}"));
            let called_back =
                ["serve (", "array_map (built-in)", "zend_call_function", "execute_ex", "thirty ("];
            assert!(stacks.under(&called_back) > 0.95 * stacks.under(&["thirty"]), "{php} {scene}");
            assert!(stacks.under(&["Shop::sixty ("]) > 0.0, "{php}");
            assert_eq!(
                stacks.under(&["{main} ("]) > 0.9 * stacks.under(&[]),
                scene.is_empty(),
                "{php}"
            );
        }
    }
}

#[test]
fn generators_that_wait_in_yield_from_are_callers() {
    let sandbox = sandbox!(Paired);
    let source = "<?php function work() { for (;;) { for ($i = 0; $i < 99999; $i++); yield; } }
        function third() { yield from work(); }
        function second() { yield from third(); }
        function first() { yield from second(); }
        echo \"\\n\"; foreach (first() as $it);";
    write(&sandbox, "chain.php", source);
    for php in phps(&sandbox) {
        let process = start(&sandbox, &format!("{php} -n chain.php"));
        sandbox.record(&format!("--runtimes -F 999 -p {} --duration 300ms", process.pid()));
        let stacks = Stacks::of(&sandbox, "");
        let nested = stacks.under(&["{main} (", "first (", "second (", "third (", "work ("]);
        assert!(nested > 0.95 * stacks.under(&[]), "{php}: {:?}", stacks.0);
    }
}

/// A FastCGI request for a script.
fn request(script: &str) -> Vec<u8> {
    let record = |kind, body: &[u8]| [&[1, kind, 0, 1, 0, body.len() as u8, 0, 0], body].concat();
    let pair = |name: &str, value: &str| {
        [&[name.len() as u8, value.len() as u8], name.as_bytes(), value.as_bytes()].concat()
    };
    let parameters = [pair("SCRIPT_FILENAME", script), pair("REQUEST_METHOD", "GET")].concat();
    [record(1, &[0, 1, 0, 0, 0, 0, 0, 0]), record(4, &parameters), record(4, &[]), record(5, &[])]
        .concat()
}

#[test]
fn the_workers_of_php_fpm_are_read() {
    let sandbox = sandbox!(Paired);
    if phps(&sandbox).is_empty() || !sandbox.has_program("php-fpm8.2") {
        return;
    }
    sandbox.open_to_all(&[]);
    let pool = "error_log = log\n[www]\nuser = nobody\ngroup = nogroup\nlisten = socket\npm = static\npm.max_children = 2";
    write(&sandbox, "pool", &format!("[global]\n{pool}\n"));
    let server = sandbox
        .spawn("php-fpm8.2 --nodaemonize -p $PWD -y pool -d opcache.file_update_protection=0");
    let mut connection = None;
    wait_until("it listens", || {
        connection = UnixStream::connect(sandbox.path("socket")).ok();
        connection.is_some()
    });
    connection
        .as_ref()
        .unwrap()
        .write_all(&request(sandbox.path("rounds.php").to_str().unwrap()))
        .unwrap();
    assert_rounds(&sandbox, server.pid(), SOURCE, "php-fpm");
    // The workers are in a process group of their own.
    server.signal(Signal::TERM);
    server.wait();
}
