//! Tests of how side-band records and /proc change the set of the target's processes.

use std::process::{Command, Stdio};

use super::*;
use crate::synthetic::{Script, build};

fn family(members: &[i32], side_band: SideBandScope) -> Processes {
    Processes::of(Some(Family::of(members.iter().copied().map(Pid).collect(), true)), side_band)
}

/// Passes the script's records through the set, and returns the pid of each record that is kept.
fn filter(processes: &mut Processes, script: &mut Script, complete: u64) -> Vec<i32> {
    let mut out = BytesMut::new();
    processes.incoming.extend_from_slice(&script.take());
    processes.filter_side_band(&script.header.events, complete, &mut out);
    let of_processes = Record::all(&out).filter(|record| record.kind().is_kernel());
    of_processes.map(|record| record.word(0).unwrap() as i32).collect()
}

fn joined(pid: i32, parent: Option<i32>, time: u64) -> Change {
    Change::Joined { pid: Pid(pid), parent: parent.map(Pid), time }
}

#[test]
fn a_child_is_a_member_whichever_ring_is_read_first_until_its_pid_is_reused() {
    let processes = &mut family(&[1], SideBandScope::Everyone);
    let script = &mut Script::default();
    script.at(20).rename(2, "child", true).at(10).fork(1, 2).fork(7, 8).rename(8, "other", true);
    assert_eq!(filter(processes, script, 100), [2, 2]);
    script.at(210).rename(3, "late", true);
    assert!(filter(processes, script, 200).is_empty());
    script.at(205).fork(2, 3).at(220).exit(2).fork(7, 2).rename(2, "stranger", true);
    assert_eq!(filter(processes, script, 300), [3, 3, 2]);
    assert!(processes.incoming.is_empty());
    let exited = Change::ThreadExited { pid: Pid(2), tid: Tid(2) };
    assert_eq!(
        processes.take_changes(),
        [joined(2, Some(1), 10), joined(3, Some(2), 205), exited, Change::Left(Pid(2))]
    );
}

#[test]
fn a_record_from_the_targets_own_event_makes_its_process_a_member_once() {
    let processes = &mut family(&[1], SideBandScope::Target);
    let script = &mut Script::default();
    script.at(20).map(2, 0x1000, "/bin/child", build(1));
    assert_eq!(filter(processes, script, 100), [2]);
    // Its FORK was in a ring that had been drained just before.
    assert_eq!(filter(processes, script.at(10).fork(1, 2), 100), [2]);
    let file = Some(CodeFile { path: b"/bin/child"[..].into(), identity: build(1) });
    let mapped = Change::MappedCode { pid: Pid(2), file, time: 20 };
    assert_eq!(processes.take_changes(), [joined(2, None, 20), mapped]);
}

#[test]
fn a_sampled_process_joins_unless_other_processes_are_sampled_too() {
    let changes = [None, Some(Bystanders::default())].map(|bystanders| {
        let mut processes = Processes { bystanders, ..family(&[1], SideBandScope::Target) };
        for pid in [1, 2] {
            processes.note_described(Pid(pid), 10);
        }
        processes.take_changes()
    });
    let mapped = Change::MappedCode { pid: Pid(1), file: None, time: 10 };
    assert_eq!(changes, [vec![mapped.clone(), joined(2, None, 10)], vec![mapped]]);
}

#[test]
fn a_bystander_that_floods_the_side_band_is_muted_and_then_read_again() {
    let bystanders = Some(Bystanders::default());
    let mut processes = Processes { bystanders, ..family(&[1], SideBandScope::Target) };
    let script = &mut Script::default();
    for pid in [1, 2].into_iter().chain([3; 5000]) {
        script.rename(pid, "name", false);
    }
    let mut out = BytesMut::new();
    processes.add_bystanders(&script.take(), &mut out);
    let kept_of = |pid| Record::all(&out).filter(|it| it.word(0).unwrap() as i32 == pid).count();
    assert_eq!([1, 2, 3].map(kept_of), [0, 1, 1000]);
    assert_eq!(processes.take_muted_bystanders(u64::MAX), [Pid(3)]);
}

#[test]
fn a_rescan_finds_the_child_whose_fork_was_lost() {
    let mut shell = Command::new("sh");
    shell.args(["-c", "exec 3<&0; cat <&3 & echo $!; wait"]);
    let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut child = String::new();
    let mut output = std::io::BufReader::new(shell.stdout.take().unwrap());
    std::io::BufRead::read_line(&mut output, &mut child).unwrap();
    let mut processes = family(&[shell.id() as i32], SideBandScope::Target);
    assert_eq!(processes.rescan(10).len(), 2);
    assert_eq!(processes.take_changes(), [joined(child.trim().parse().unwrap(), None, 10)]);
    shell.wait().unwrap();
}

#[test]
fn ended_members_leave_at_once_and_are_forgotten_after_their_last_records() {
    let processes = &mut family(&Vec::from_iter(1..100), SideBandScope::Everyone);
    let script = &mut Script::default();
    processes.remove_ended(|pid| pid.0 > 2);
    assert_eq!(processes.take_changes().len(), 97);
    assert_eq!(filter(processes, script.exit(5).exit(2), 100), [5, 2]);
    processes.remove_ended(|pid| pid.0 == 2);
    assert_eq!(processes.take_changes().last(), Some(&Change::Left(Pid(2))));
    processes.remove_ended(|_| false);
    assert_eq!(processes.list(), [Pid(1)]);
}
