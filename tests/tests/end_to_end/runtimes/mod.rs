//! Function names in Python, Ruby, PHP, Java and Node. Each is tested as Debian has it, and with
//! `cargo xtask test --all-versions` also in the other versions.

mod dumps;
mod harmlessness;
mod java;
mod node;
mod php;
mod python;
mod ruby;
mod unnamed;

use std::fs;

use recorder_tests::host;
use recorder_tests::process::Running;
use recorder_tests::sandbox::Sandbox;

fn write(sandbox: &Sandbox, name: &str, text: &str) {
    fs::write(sandbox.path(name), text).unwrap();
}

/// Folded stacks: the frames of each, root first, and its weight.
struct Stacks(Vec<(Vec<String>, f64)>);

impl Stacks {
    fn parse(folded: &str) -> Self {
        let stack = |line: &str| {
            let (frames, weight) = line.rsplit_once(' ').unwrap();
            (frames.split(';').map(String::from).collect(), weight.parse().unwrap())
        };
        Self(folded.lines().map(stack).collect())
    }

    #[track_caller]
    fn of(sandbox: &Sandbox, flags: &str) -> Self {
        Self::parse(
            &sandbox.run(&format!("recorder export --format folded {flags}")).succeeds().stdout,
        )
    }

    /// Sums the weights of the stacks whose frames contain these words, in this order.
    fn under(&self, words: &[&str]) -> f64 {
        let has_all = |frames: &[String]| {
            let mut rest = frames.iter();
            words.iter().all(|word| rest.any(|frame| frame.contains(word)))
        };
        self.0.iter().filter(|(frames, _)| has_all(frames)).map(|(_, weight)| weight).sum()
    }

    /// Returns the share of each of a `split` program's three functions in their combined weight.
    fn split(&self) -> [f64; 3] {
        let weights = ["sixty", "thirty", "ten"].map(|name| {
            let is_named = |frame: &String| {
                frame.split(|c: char| !c.is_alphanumeric()).any(|word| word == name)
            };
            self.0.iter().filter(|it| it.0.iter().any(is_named)).map(|it| it.1).sum::<f64>()
        });
        weights.map(|weight| weight / weights.iter().sum::<f64>())
    }
}

#[track_caller]
fn assert_near(found: [f64; 3], expected: [f64; 3], tolerance: f64, what: &str) {
    let is_near = found.iter().zip(expected).all(|(found, it)| (found - it).abs() <= tolerance);
    assert!(is_near, "{what}: {found:?} is not {expected:?}");
}

const SPLIT: [f64; 3] = [0.6, 0.3, 0.1];

/// Debian's program if it is installed, and the one in the folder of each further version.
fn versions(sandbox: &Sandbox, debians: &str, package: &str, program: &str) -> Vec<String> {
    let mut found = Vec::from_iter(sandbox.has_program(debians).then(|| debians.to_owned()));
    let folders = std::env::var_os("RECORDER_ALL_VERSIONS").map(|it| fs::read_dir(it).unwrap());
    let folders = folders.into_iter().flatten().flatten();
    let own =
        folders.filter(|it| it.file_name().to_string_lossy().starts_with(&format!("{package}-")));
    found.extend(own.map(|it| format!("{}/{program}", it.path().display())));
    found
}

/// Starts one of the programs `rounds`, and waits until it works.
fn start(sandbox: &Sandbox, command: &str) -> Running {
    let mut process = sandbox.spawn(command);
    process.read_line();
    process
}

/// Records one of the programs `rounds`, and checks its shares, that its stacks are whole, and that a
/// filter keeps just what the picture shows. A comment in its `source` marks its hottest line.
#[track_caller]
fn assert_rounds(sandbox: &Sandbox, pid: u32, source: &str, case: &str) -> Stacks {
    let (rate, seconds, tolerance) =
        if host::is_emulated() { (100, 10, 0.08) } else { (1999, 1, 0.05) };
    let clock = format!("-e cpu-clock/freq={rate}/");
    let events =
        format!("{clock} -e cpu-clock/freq={rate},name=chosen/ --filter 'stack == thirty'");
    let events = if source.contains("class Rounds") {
        events.replace("thirty", "Rounds.thirty")
    } else {
        events
    };
    sandbox.record(&format!("--runtimes {events} -p {pid} --descendants --duration {seconds}"));
    let [all, chosen] = &sandbox.stats().events[..] else { panic!("not two events") };
    let cut: u64 = all.cut_stacks.iter().map(|it| it.1).sum();
    assert!(
        cut * 50 <= all.kept && chosen.undecided * 50 <= all.kept,
        "{case}: {all:?} {chosen:?}"
    );
    let (stacks, filtered) = (Stacks::of(sandbox, ""), Stacks::of(sandbox, "-e chosen"));
    assert_near(stacks.split(), SPLIT, tolerance, case);
    assert!(stacks.under(&["serve", "burn"]) > 0.98 * stacks.under(&["burn"]), "{case}");
    let kept = filtered.under(&[]) - filtered.under(&["[undecided]"]);
    assert!((kept - filtered.under(&["thirty"])).abs() < 1.0, "{case}");
    assert!(
        (kept / stacks.under(&["thirty"]) - 1.0).abs() < 4.0 * tolerance,
        "{case}: {all:?} {chosen:?}"
    );
    let line = 1 + source.lines().position(|it| it.ends_with(" the work")).unwrap();
    let script = sandbox.run("recorder script -e chosen -F ip,sym,srcline").succeeds().stdout;
    let at_work = script
        .split("\n\n")
        .filter(|it| it.contains("ounds.") && it.contains(&format!(":{line}\n")));
    assert!(
        at_work.count() as u64 * 2 > chosen.kept,
        "{case}: {}",
        &script[..script.len().min(3000)]
    );
    stacks
}
