//! An ordinary user's processes cannot push root's `serve` past its memory bound, nor cost other
//! users their symbols.

use std::fs;

use recorder_tests::agent::Agent;
use recorder_tests::process::{Running, wait_until};
use recorder_tests::sandbox;
use recorder_tests::sandbox::{AS_USER, Sandbox};

use super::*;

const MAX_MEBIBYTES: u64 = 200;

fn serve(sandbox: &Sandbox, workloads: &[Running]) -> Agent {
    let pids = Vec::from_iter(workloads.iter().map(|it| it.pid().to_string()));
    Agent::start(sandbox, &format!("-F 99 -p {}", pids.join(",")))
}

#[track_caller]
fn wait_for_functions(agent: &Agent, functions: &[&str]) {
    wait_until("the functions are named", || {
        let profile = agent.client.get(&format!("{PROFILE}?seconds=0.5")).profile();
        functions.iter().all(|function| profile.under(&[function]) > 0)
    });
}

#[track_caller]
fn assert_small(agent: &Agent) {
    let peak = agent.process.peak_memory();
    assert!(peak < MAX_MEBIBYTES, "{peak} MiB\n{}", agent.process.read_stderr());
}

#[test]
fn large_jit_maps_are_named_within_one_bound() {
    let sandbox = sandbox!();
    sandbox.open_to_all(&["jit"]);
    let filler = (0..300_000).map(|number| format!("{:x} 10 {number:0100}\n", 16 * number));
    let (filler, mut maps) = (filler.collect::<String>(), Vec::new());
    let functions = ["first", "second", "third", "fourth"];
    let workloads = functions.map(|function| {
        let mut workload = sandbox.spawn(&format!("{AS_USER} ./jit spin=0"));
        let map = workload.read_line();
        fs::write(&map, format!("{filler}200000000000 8 {function}\n")).unwrap();
        sandbox.run(&format!("chown 54321 {map}")).succeeds();
        maps.push(map);
        workload
    });
    let agent = serve(&sandbox, &workloads);
    wait_for_functions(&agent, &functions);
    maps.iter().for_each(|map| fs::remove_file(map).unwrap());
    assert_small(&agent);
}

/// Points an ELF section at a hole of `bytes` bytes at the file's end, which takes no disk space.
fn inflate_section(sandbox: &Sandbox, file: &str, section: &str, bytes: u64) {
    let listing = sandbox.run(&format!("readelf -SW {file}")).succeeds().stdout;
    let line = listing.lines().find(|line| line.contains(&format!(" {section} "))).unwrap();
    let index: usize = line.split(['[', ']']).nth(1).unwrap().trim().parse().unwrap();
    let mut image = fs::read(sandbox.path(file)).unwrap();
    let header = u64::from_le_bytes(image[0x28..0x30].try_into().unwrap()) as usize + 64 * index;
    let start = image.len().next_multiple_of(4096) as u64;
    let offset_and_size = [start, bytes].map(u64::to_le_bytes);
    image[header + 24..header + 40].copy_from_slice(offset_and_size.as_flattened());
    fs::write(sandbox.path(file), image).unwrap();
    fs::File::options()
        .write(true)
        .open(sandbox.path(file))
        .unwrap()
        .set_len(start + bytes)
        .unwrap();
}

#[test]
fn binaries_that_claim_or_inflate_to_gigabytes_stay_within_one_bound() {
    let sandbox = sandbox!();
    sandbox.open_to_all(&[]);
    let source = "int NAME(void) { for (volatile int turn = 0;; turn++) {} }\n\
        int main(void) { __builtin_puts(\"\"); return NAME(); }";
    fs::write(sandbox.path("spin.c"), source).unwrap();
    // Each `xz` binary has a `.gnu_debugdata` section of 10 KB that decompresses to 60 MB.
    let script = "for name in innocent symtab dynsym plt xz1 xz2 xz3 xz4; do
            cc -rdynamic -DNAME=in_$name spin.c -o $name; done
        cp xz1 inner; truncate -s 60M inner; xz -1 inner
        for name in xz?; do objcopy -S --add-section .gnu_debugdata=inner.xz $name; done
        chown 54321 symtab dynsym plt xz?; chown 54329 innocent";
    sandbox.run_script("sh -e", script).succeeds();
    for name in ["symtab", "dynsym", "plt"] {
        inflate_section(&sandbox, name, &format!(".{name}"), 24 << 26);
    }
    let workloads = ["symtab", "dynsym", "plt", "xz1", "xz2", "xz3", "xz4", "innocent"]
        .map(|name| sandbox.spawn(&format!("{AS_USER} ./{name}")));
    let agent = serve(&sandbox, &workloads);
    wait_for_functions(&agent, &["in_innocent", "in_plt"]);
    wait_until("each is read or refused", || {
        agent.process.read_stderr().matches("too much memory").count() >= 6
    });
    assert_small(&agent);
}

#[test]
fn mappings_of_countless_long_paths_stay_within_one_bound() {
    let sandbox = sandbox!();
    sandbox.open_to_all(&["long_paths"]);
    sandbox.run("install -d -o 54321 own").succeeds();
    let mut workloads =
        [sandbox.spawn(&format!("{AS_USER} ./long_paths own 25000")), sandbox.spawn("shares")];
    let pids = format!("{},{}", workloads[0].pid(), workloads[1].pid());
    let agent = Agent::start(&sandbox, &format!("-p {pids}"));
    workloads[0].send_line();
    workloads[0].read_line();
    wait_for_functions(&agent, &["sixty"]);
    assert_small(&agent);
}

#[test]
fn a_profile_whose_names_would_take_too_much_memory_is_refused() {
    let sandbox = sandbox!();
    let agent = Agent::start(&sandbox, "-e page-faults:u -c 50 --filter 'comm == jit' -a");
    let offsets = || (8..4096).step_by(8);
    let steps = String::from_iter(offsets().map(|offset| format!(" run={offset:x}")));
    let entry = |offset| format!("2000000{offset:05x} 8 {offset}{}\n", "x".repeat(32_000));
    // Each run leaves 16 MB of symbol names in the window, which compresses them to almost nothing.
    for _ in 0..8 {
        let mut workload = sandbox.spawn(&format!("jit wait {steps} wait run=0 wait"));
        let map = workload.read_line();
        workload.read_line();
        // The second, small map replaces the first, which frees the first one's share of the
        // budget.
        for text in [String::from_iter(offsets().map(entry)), entry(0)] {
            fs::write(&map, text).unwrap();
            workload.send_line();
            workload.read_line();
            agent.client.get(&format!("{PROFILE}?last=0.01")).has_status(200);
        }
        fs::remove_file(map).unwrap();
    }
    agent.client.get(&format!("{PROFILE}?last=10m")).refuses(503, "over 96.0 MiB to make");
}
