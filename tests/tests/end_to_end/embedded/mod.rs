//! Symbols that are embedded in recordings, and further sources of symbols.

mod elsewhere;
mod jit;
mod losing;
mod nameless;
mod outputs;
mod sources;

use std::fs;

use recorder_tests::process::Outcome;
use recorder_tests::sandbox::Sandbox;
use recorder_tests::stats::{BY_FUNCTION, parse_functions};

const FAULTS: &str = "-e page-faults:u -c 1";
/// A run that is long enough for recorder to be scheduled on a busy host, but shorter than the time
/// between two drains.
const RUN: &str = "./app 100 20000";

#[track_caller]
fn shell(sandbox: &Sandbox, script: &str) -> String {
    sandbox.run_script("sh -e", script).succeeds().stdout
}

/// Returns a command line that runs recorder as if on another host: under another host name,
/// without /proc, and with no files but itself and the sandbox's recordings.
fn away(sandbox: &Sandbox) -> String {
    let script = r#"rm -rf away; mkdir -p away/own
        cp -L bin/recorder $(ldd bin/recorder | grep -o '/[^ ]*') away/own
        for file in *.data*; do [ ! -f "$file" ] || ln "$file" away; done
        cd away/own; mv ld-* loader
        echo 'hostname laptop; exec chroot away /own/loader --library-path /own /own/recorder "$@"' > ../../enter"#;
    shell(sandbox, script);
    "unshare --mount --uts sh enter".into()
}

#[track_caller]
fn read_elsewhere(sandbox: &Sandbox, arguments: &str) -> Outcome {
    sandbox.run(&format!("{} {arguments}", away(sandbox))).succeeds()
}

/// Counts the samples of `function` in `file`, using only the symbols that the file embeds.
#[track_caller]
fn embedded_samples_of(sandbox: &Sandbox, file: &str, function: &str) -> u64 {
    let report = read_elsewhere(sandbox, &format!("report -f -i {file} -g none {BY_FUNCTION}"));
    let rows = parse_functions(&report.stdout).into_iter();
    rows.filter(|(name, _)| name == function).map(|(_, samples)| samples).sum()
}

/// Checks that each command prints the same for the file `there`, read as if on another host, as
/// for the file `here`, read on this one.
#[track_caller]
fn assert_reads_the_same(sandbox: &Sandbox, [here, there]: [&str; 2], commands: &[&str]) {
    let away = away(sandbox);
    for command in commands {
        let read = |recorder: &str, file| {
            sandbox.run(&format!("{recorder} {command} -i {file}")).succeeds().stdout
        };
        let (expected, found) = (read("recorder", here), read(&away, there));
        let same = expected.chars().zip(found.chars()).take_while(|(a, b)| a == b).count();
        let around =
            |text: &str| String::from_iter(text.chars().skip(same.saturating_sub(200)).take(400));
        assert!(
            !expected.is_empty() && found == expected,
            "{command}:\n{}\nbecame\n{}",
            around(&expected),
            around(&found)
        );
    }
}

/// Copies a recording, and hides its embedded symbols by giving their notes an unknown kind.
fn without_names(sandbox: &Sandbox, from: &str, to: &str) {
    let mut bytes = fs::read(sandbox.path(from)).unwrap();
    for at in (0..bytes.len() - 12).step_by(8) {
        if let [b'r', b'e', b'c', b'o', b'r', b'd', b'e', b'r', 1, 0, kind @ 7..=9, 0] =
            &mut bytes[at..at + 12]
        {
            *kind = 99;
        }
    }
    fs::write(sandbox.path(to), bytes).unwrap();
}
