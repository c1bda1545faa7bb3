//! Further sources of symbols and lines: Go's own table, split DWARF, a debug file without its
//! binary, and debuginfod.

use std::fs;
use std::net::{TcpListener, TcpStream};

use recorder_tests::process::wait_until;
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::{FAULTS, shell};

#[track_caller]
fn count(sandbox: &Sandbox, arguments: &str, phrase: &str) -> usize {
    sandbox.run(&format!("recorder {arguments}")).succeeds().stdout.matches(phrase).count()
}

/// Checks that `script` and a filter each find `expected` samples in the inlined function `poke`.
/// The `inlined` workload takes 200 faults there.
#[track_caller]
fn assert_sees_poke(sandbox: &Sandbox, flags: &str, expected: usize) {
    let counts = [
        count(sandbox, &format!("script --inline -F ip,sym {flags}"), " poke"),
        count(sandbox, &format!("script -G -F comm --filter 'stack == poke' {flags}"), "app"),
    ];
    assert_eq!(counts, [expected; 2], "{flags}");
}

fn build_inlined(sandbox: &Sandbox, flags: &str) {
    fs::write(sandbox.path("inlined.c"), include_str!("../../../workloads/inlined.c")).unwrap();
    shell(sandbox, &format!("cc -O2 -g -fno-omit-frame-pointer {flags} inlined.c -o app"));
}

#[test]
fn stripped_go_reads_as_it_does_with_dwarf() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_program("go") {
        return;
    }
    fs::write(sandbox.path("callers.go"), include_str!("../../../programs/callers.go")).unwrap();
    for mode in ["exe", "pie"] {
        let stacks = ["", "-s -w"].map(|strip| {
            shell(
                &sandbox,
                &format!("go build -buildmode={mode} -ldflags='{strip}' -o app callers.go"),
            );
            let filter = "--filter 'stack == main.tuckedIn, sym == main.leaf'";
            sandbox.record(&format!("{FAULTS} {filter} -- ./app inlined 50"));
            let script =
                sandbox.run("recorder script --inline -F ip,sym,srcline").succeeds().stdout;
            let without_address = |line: &str| {
                line.trim()
                    .trim_start_matches(|c: char| c.is_ascii_hexdigit() && line.starts_with('\t'))
                    .replace(".abi0", "")
            };
            Vec::from_iter(script.lines().map(without_address))
        });
        assert_eq!(stacks[0].iter().filter(|line| line.contains("main.tuckedIn")).count(), 50);
        assert_eq!(stacks[0], stacks[1], "{mode}");
    }
}

#[test]
fn split_dwarf_is_found_where_it_was_made_beside_the_binary_and_in_a_package() {
    let sandbox = sandbox!(Paired);
    for version in [4, 5] {
        build_inlined(&sandbox, &format!("-gsplit-dwarf -gdwarf-{version}"));
        shell(&sandbox, "rm -rf moved; mkdir moved; mv app moved");
        sandbox.record(&format!("{FAULTS} -g -- moved/app"));
        assert_sees_poke(&sandbox, "", 200);
        // binutils' `dwp` packs only DWARF 4.
        if version == 4 {
            shell(&sandbox, "dwp -e moved/app; mv *.dwo kept");
            assert_sees_poke(&sandbox, "", 200);
            shell(&sandbox, "rm moved/app.dwp; mv kept app-inlined.dwo");
        }
        shell(&sandbox, "mv *.dwo moved");
        assert_sees_poke(&sandbox, "", 200);
        shell(&sandbox, "rm moved/*.dwo");
        assert_sees_poke(&sandbox, "", 0);
    }
}

#[test]
fn a_debug_file_stands_in_for_its_binary() {
    let sandbox = sandbox!(Paired);
    for flags in ["", "-no-pie", "-fuse-ld=lld -Wl,--build-id", "-Wl,-z,noseparate-code"] {
        build_inlined(&sandbox, flags);
        sandbox.record(&format!("{FAULTS} -N -g -- ./app"));
        let script = r#"id=$(readelf -n app | sed -n 's/.*Build ID: //p'); folder=root/usr/lib/debug/.build-id/$(echo $id | cut -c-2)
            mkdir -p $folder; objcopy --only-keep-debug app $folder/${id#??}.debug; rm app"#;
        shell(&sandbox, script);
        assert_eq!(
            count(&sandbox, "script --inline -F ip,sym --symfs root", " poke"),
            200,
            "{flags}"
        );
        assert_eq!(
            count(
                &sandbox,
                "report --no-children -n -s srcline -g none --symfs root",
                "200  inlined.c:7"
            ),
            1
        );
        sandbox.run("recorder annotate main --symfs root").exits_with(1).says(&["code of app"]);
    }
}

#[test]
fn a_compressed_section_takes_only_what_it_really_holds() {
    let sandbox = sandbox!(Paired);
    build_inlined(&sandbox, "-gz=zlib");
    sandbox.record(&format!("{FAULTS} -g -- ./app"));
    assert_sees_poke(&sandbox, "", 200);
    let offset = shell(&sandbox, "objdump -h app | awk '$2 == \".debug_info\" { print $6 }'");
    let mut bytes = fs::read(sandbox.path("app")).unwrap();
    bytes[usize::from_str_radix(offset.trim(), 16).unwrap() + 8..][..8]
        .copy_from_slice(&(2u64 << 30).to_le_bytes());
    fs::write(sandbox.path("app"), bytes).unwrap();
    let svg =
        sandbox.run("prlimit --data=300000000 recorder export --format svg").succeeds().stdout;
    assert!(svg.contains("<title>main (") && !svg.contains("poke"));
}

#[test]
fn debuginfod_is_asked_only_when_wanted_and_not_for_long() {
    let sandbox = sandbox!(Paired);
    if sandbox.has_program("debuginfod") && sandbox.has_program("ip") {
        // debuginfod listens on every address that it finds, so it gets a network namespace of its
        // own.
        sandbox.with_only_loopback(|| ask_debuginfod(&sandbox));
    }
}

fn ask_debuginfod(sandbox: &Sandbox) {
    build_inlined(sandbox, "");
    shell(
        sandbox,
        "mkdir served; objcopy --only-keep-debug app served/app.debug; strip app; cp app served",
    );
    sandbox.record(&format!("{FAULTS} -g -- ./app"));
    shell(sandbox, "rm app");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let _server = sandbox.spawn(&format!("debuginfod -d :memory: -p {port} -F served"));
    wait_until("the server has read its files", || {
        let Ok(mut stream) = TcpStream::connect(("127.0.0.1", port)) else { return false };
        std::io::Write::write_all(&mut stream, b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let metrics = std::io::read_to_string(stream).unwrap();
        ["found_debuginfo_total", "found_executable_total", "thread_busy{role=\"scan\"} 0"]
            .iter()
            .all(|it| metrics.contains(it))
    });
    let url = format!("http://127.0.0.1:{port}");
    let with_variable =
        |flag| shell(sandbox, &format!("DEBUGINFOD_URLS={url} recorder script --inline {flag}"));
    assert!(!with_variable("").contains("poke") && with_variable("--debuginfod").contains("poke"));
    assert_sees_poke(sandbox, &format!("--debuginfod={url}"), 200);
    sandbox.run(&format!("recorder archive --debuginfod={url} -o whole.data")).succeeds();
    assert!(
        super::read_elsewhere(sandbox, "annotate main -i whole.data")
            .stdout
            .contains("inlined.c:7")
    );

    // This server accepts connections, but never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    shell(sandbox, "rm -r .cache");
    let flags =
        format!("--debuginfod=http://{} --debuginfod-timeout 300ms", silent.local_addr().unwrap());
    sandbox.run(&format!("recorder report {flags}")).succeeds().says(&["used up its time"]);
    let address = silent.local_addr().unwrap();
    drop(silent);
    let refused = sandbox.run(&format!("recorder report --debuginfod=http://{address}"));
    refused.succeeds().says(&["gave no file", "Connection refused"]);
    sandbox.run("recorder report --debuginfod").exits_with(1).says(&["DEBUGINFOD_URLS"]);
}
