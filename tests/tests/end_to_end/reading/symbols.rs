//! Each source of symbols for a recording that does not embed them.

use std::os::unix::ffi::OsStrExt;

use recorder_tests::sandbox::Sandbox;
use recorder_tests::{host, sandbox};

use super::builder::*;
use super::elf::{X86_64, map_program};
use super::{has_tools, lines, shell};

const BINUTILS: &[&str] = &["objcopy", "strip", "readelf", "objdump"];
const FAULTS: &str = "-N -e page-faults -c 1 -- ./app 300 400";

/// Records `app`, a stripped copy of the workload whose symbols are in the file `symbols`. Returns
/// its path in a directory that is indexed by build id.
fn record_stripped(sandbox: &Sandbox) -> String {
    shell(sandbox, "objcopy --only-keep-debug bin/faults symbols; strip -o app bin/faults");
    sandbox.record(FAULTS);
    assert!(!resolves(sandbox, ""));
    let id = shell(sandbox, "readelf -n app | sed -n 's/.*Build ID: //p'").stdout;
    format!(".build-id/{}/{}", &id[..2], id[2..].trim())
}

fn resolves(sandbox: &Sandbox, flags: &str) -> bool {
    let rows = lines(sandbox, &format!("report -n -s sym {flags}"));
    rows.iter().any(|row| row.ends_with(" 400 [.] touch_other"))
}

#[test]
fn a_debuglink_is_followed() {
    let sandbox = sandbox!();
    if has_tools(&sandbox, BINUTILS) {
        record_stripped(&sandbox);
        shell(&sandbox, "objcopy --add-gnu-debuglink=symbols app");
        assert!(resolves(&sandbox, ""));
        shell(&sandbox, "mkdir .debug; mv symbols .debug");
        assert!(resolves(&sandbox, ""));
        shell(&sandbox, "objcopy --only-keep-debug bin/stacks .debug/symbols");
        assert!(!lines(&sandbox, "report -s sym").concat().contains("step_"));
    }
}

#[test]
fn symfs_stands_for_the_root_and_has_a_build_id_folder() {
    let sandbox = sandbox!();
    if has_tools(&sandbox, BINUTILS) {
        let entry = record_stripped(&sandbox);
        shell(&sandbox, "install -D bin/faults whole/$PWD/app; install -D app split/$PWD/app");
        assert!(resolves(&sandbox, "--symfs whole") && !resolves(&sandbox, "--symfs split"));
        shell(&sandbox, &format!("install -D symbols split/usr/lib/debug/{entry}.debug"));
        assert!(resolves(&sandbox, "--symfs split"));
    }
}

#[test]
fn mini_debug_info_is_unpacked() {
    let sandbox = sandbox!();
    if has_tools(&sandbox, BINUTILS) && has_tools(&sandbox, &["xz"]) {
        record_stripped(&sandbox);
        shell(&sandbox, "xz symbols; objcopy --add-section .gnu_debugdata=symbols.xz app");
        assert!(resolves(&sandbox, ""));
    }
}

#[test]
fn perfs_cache_stands_in_for_a_deleted_binary() {
    let sandbox = sandbox!();
    if sandbox.has_perf("perf-6.12") {
        shell(&sandbox, "cp bin/faults app");
        sandbox.record(FAULTS);
        shell(&sandbox, "perf-6.12 buildid-cache --add app; rm app");
        assert!(resolves(&sandbox, ""));
        shell(&sandbox, "rm -r .debug");
        assert!(!resolves(&sandbox, ""));
    }
}

#[test]
fn another_build_is_never_used_and_is_named_once() {
    let sandbox = sandbox!();
    shell(&sandbox, "cp bin/faults app");
    sandbox.record("-N -e page-faults -c 1 -g -- sh -c './app 300 400; ./app 1 1'");
    shell(&sandbox, "cp bin/stacks app");
    for command in ["report", "script"] {
        let outcome = sandbox.run(&format!("recorder {command}")).succeeds();
        assert!(!outcome.stdout.contains("step_") && !outcome.stdout.contains("touch_"));
        assert_eq!(outcome.stderr.matches("app has another build id").count(), 1, "{outcome:?}");
    }
}

#[test]
fn a_live_process_leads_into_its_mount_namespace() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["unshare", "mount"]) {
        return;
    }
    shell(&sandbox, "mkdir box; cp bin/stacks box/app");
    let inside = "mount -t tmpfs none box && cp bin/faults box/app && exec box/app -g 300 400";
    let workload = sandbox.spawn(&format!("unshare --mount sh -c '{inside}'"));
    let mut workload = recorder_tests::faults::Gated::new(workload);
    let recorder = sandbox.attach(&format!("-N -e page-faults -c 1 -p {}", workload.process.pid()));
    workload.work();
    recorder.finish().succeeds();
    assert!(resolves(&sandbox, ""));
    workload.process.finish();
    assert!(!resolves(&sandbox, ""));
}

#[test]
fn kallsyms_names_a_moved_kernel_and_its_modules() {
    let sandbox = sandbox!();
    let mut recording = Recording::default().with_names(&sandbox);
    recording.sample(Sample::at(1, &[KERNEL_FRAMES, KERNEL_TEXT + 0x1ff]));
    recording.sample(Sample { period: 3, ..Sample::at(2, &[KERNEL_FRAMES, !0x3fff_ffff + 8]) });
    recording.save(&sandbox);
    assert_eq!(
        lines(&sandbox, "report --no-children -g none -s dso,sym --kallsyms kallsyms"),
        ["75.00% [disk] [k] read_block", "25.00% [kernel.kallsyms] [k] handle_fault"]
    );
    let foreign = sandbox.run("recorder report --no-children -g none").succeeds();
    assert!(foreign.stdout.contains("[k] 0xffffffff810001ff"), "{foreign:?}");
    assert_eq!(foreign.stderr.matches("another build").count(), 1, "{foreign:?}");
}

#[test]
fn a_given_vmlinux_names_a_moved_kernel() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["cc"]) {
        return;
    }
    let mut recording = Recording::default().with_names(&sandbox);
    recording.sample(Sample::at(1, &[KERNEL_FRAMES, KERNEL_TEXT + 0x1ff]));
    recording.save(&sandbox);
    let function = |name| format!(".type {name}, %function; {name}: .zero 256; .size {name}, 256;");
    let source = ["_text", "in_vmlinux"].map(function).concat();
    shell(&sandbox, &format!("echo '{source}' | cc -x assembler - -nostdlib -static -o vmlinux"));
    assert_eq!(
        lines(&sandbox, "report --no-children -g none -s sym -k vmlinux"),
        ["100.00% [k] in_vmlinux"]
    );
}

#[test]
fn plt_stubs_and_the_vdso_have_names() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, BINUTILS) {
        return;
    }
    let stub = shell(&sandbox, "objdump -d bin/spin | sed -n 's/ <clock@plt>:$//p'").stdout;
    let features = vec![(OS_RELEASE, &*host::kernel_setting("osrelease").leak())];
    let mut recording = Recording { features, ..Recording::default() };
    let (program, vdso) = (1 << 40, 1 << 44);
    let path = sandbox.path("bin/spin");
    recording.map(0, PID, program..program + 0x4000, path.as_os_str().as_bytes());
    recording.map(0, PID, vdso..vdso + 0x2000, b"[vdso]");
    recording.sample(Sample::at(1, &[program + u64::from_str_radix(stub.trim(), 16).unwrap()]));
    (vdso..vdso + 0x2000).step_by(4).for_each(|ip| recording.sample(Sample::at(2, &[ip])));
    recording.save(&sandbox);
    let rows = lines(&sandbox, "report --no-children -g none -s dso,sym");
    assert!(rows.iter().any(|row| row.ends_with("spin [.] clock@plt")));
    assert!(rows.iter().any(|row| row.contains("[vdso]") && row.ends_with("clock_gettime")));
}

#[test]
fn names_are_demangled_and_made_harmless() {
    let sandbox = sandbox!();
    let names: [(&[u8], &str); 5] = [
        (b"_ZN5space3fooEii", "space::foo(int, int)"),
        (b"_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        (b"_RNvCs15kBYyAo9fc_7mycrate7example", "mycrate::example"),
        (b"b", "b"),
        (b"evil\x1b[2J\n\"\xff", r#"evil\x1b[2J\x0a"\xff"#),
    ];
    let mut recording = Recording::default();
    recording.comm(0, PID, b"a\x1b]0;\x07\r\n\"\xfe");
    let functions = names.map(|(name, _)| (name, &[0x90, 0xc3][..]));
    let addresses = map_program(&sandbox, &mut recording, X86_64, &functions);
    addresses.iter().for_each(|&address| recording.sample(Sample::at(1, &[address])));
    recording.save(&sandbox);
    let printed = lines(&sandbox, "script -F ip,sym");
    let shown: Vec<_> = printed.iter().map(|line| line.split_once(' ').unwrap().1).collect();
    assert_eq!(shown, names.map(|(_, shown)| shown));
    let annotate = format!("annotate '{}'", names[4].1);
    for command in ["report", "report -g folded -t,", "script --show-task-events", &annotate] {
        let text = sandbox.run(&format!("recorder {command}")).succeeds().stdout;
        assert!(text.contains(names[4].1), "{command}: {text}");
        assert!(!text.contains(|c: char| c.is_control() && c != '\n' && c != '\t'), "{text:?}");
    }
    for command in ["report", "script", &annotate] {
        let text = sandbox.run(&format!("recorder {command} --json")).succeeds().stdout;
        let documents = text.lines().map(serde_json::from_str::<serde_json::Value>);
        assert!(documents.map(Result::unwrap).count() > 0, "{command}");
    }
}

#[test]
fn dwarf_gives_inlined_frames_and_source_lines() {
    let sandbox = sandbox!();
    sandbox.record("-e page-faults -c 1 -g -- inlined");
    let report = |flags: &str| lines(&sandbox, &format!("report -d inlined {flags}")).join("\n");
    assert!(report("--no-children -g none -n -s srcline").contains(" 200 inlined.c:7"));
    assert!(report("-s sym --inline -g none").contains("[.] poke (inlined)"));
    assert!(!report("-s sym --no-inline").contains("poke"));
    let script = |flags: &str| lines(&sandbox, &format!("script {flags}")).join("\n");
    assert_eq!(script("-F ip,sym --inline").matches(" poke").count(), 200);
    assert_eq!(script("-F ip,sym --no-inline").matches(" poke").count(), 0);
    assert_eq!(script("-F ip,sym,srcline --no-inline").matches("inlined.c:7").count(), 200);
}
