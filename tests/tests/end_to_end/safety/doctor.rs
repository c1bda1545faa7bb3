//! `recorder doctor` agrees with what `record` can do.

use recorder_tests::process::Outcome;
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

/// A substring of each ability's name in `doctor`, and `record` flags that need that ability.
const ABILITY_FLAGS: [(&str, &str); 8] = [
    ("your own commands", "-e cpu-clock:u"),
    ("sample the kernel", "-e cpu-clock:k"),
    ("whole CPUs", "-e cpu-clock:u -a"),
    ("hardware counters", "-e cycles:u"),
    ("tracepoints", "-e sched:sched_switch"),
    ("filter in the kernel", "-e cpu-clock:u --filter 'pid > 0'"),
    ("filter by time", "-e cpu-clock:u --filter 'time > 0'"),
    ("probe programs", "-e cpu-clock:u --calls exit"),
];

/// Returns the remedy that `doctor` printed for an ability, or `None` if the ability is `ok`.
#[track_caller]
pub fn remedy(doctor: &Outcome, ability: &str) -> Option<String> {
    let is_remedy = |line: &&str| line.starts_with(' ');
    let mut lines =
        doctor.stdout.lines().skip_while(|line| is_remedy(line) || !line.contains(ability));
    let verdict = lines.next().unwrap_or_else(|| panic!("no `{ability}`: {doctor:?}"));
    let remedy: String = lines.take_while(is_remedy).collect();
    assert!(verdict.starts_with(if remedy.is_empty() { "ok " } else { "no " }), "{doctor:?}");
    (!remedy.is_empty()).then_some(remedy)
}

#[track_caller]
fn assert_truthful(sandbox: &Sandbox, prefix: &str) -> Outcome {
    let doctor = sandbox.run(&format!("{prefix} recorder doctor"));
    assert_eq!(
        doctor.status.success(),
        remedy(&doctor, ABILITY_FLAGS[0].0).is_none(),
        "{doctor:?}"
    );
    for (ability, flags) in ABILITY_FLAGS {
        let trial = sandbox.run(&format!("{prefix} recorder record -o /dev/null {flags} -- true"));
        let works = remedy(&doctor, ability).is_none();
        assert_eq!(works, trial.status.success(), "{doctor:?}\n{trial:?}");
    }
    doctor
}

#[test]
fn it_tells_root_the_truth() {
    let sandbox = sandbox!();
    let doctor = assert_truthful(&sandbox, "").succeeds();
    assert_eq!(remedy(&doctor, "filter in the kernel"), None);
    assert!(!sandbox.path("perf.data").exists());
}

#[test]
fn it_tells_a_user_the_truth_and_the_remedy() {
    let sandbox = sandbox!();
    let doctor = assert_truthful(&sandbox, &sandbox.as_user(&[]));
    assert!(remedy(&doctor, "filter in the kernel").unwrap().contains("setcap"), "{doctor:?}");
}
