//! Every sample is kept, filtered or lost, and the file says which.

use recorder_tests::faults::{KEEP_WANTED, sorted_addresses, wanted_addresses};
use recorder_tests::perf_data::{PerfData, kind};
use recorder_tests::process::Signal;
use recorder_tests::sandbox::Sandbox;
use recorder_tests::{host, sandbox};
use rustix::time::ClockId;

const DROPPED_BY_FILTER: u16 = 0x8000;
const RING_FULL: u16 = 0;

/// Sums an event's `LOST_SAMPLES` records of one cause, and checks the form of all of them.
fn lost_samples(recording: &PerfData, event: usize, cause: u16) -> u64 {
    let mut total = 0;
    for record in recording.records_of(kind::LOST_SAMPLES) {
        let owner = recording.event_with_id(record.id());
        assert!(!recording.events[owner].is_dummy(), "side-band loss posing as sample loss");
        assert_eq!(8 + record.body.len(), 16 + recording.events[owner].trailer_size());
        assert!([DROPPED_BY_FILTER, RING_FULL].contains(&record.misc), "{record:?}");
        assert_ne!(record.word_at(0), 0, "a record of no loss");
        if (owner, record.misc) == (event, cause) {
            total += record.word_at(0);
        }
    }
    total
}

#[test]
fn exactly_the_wanted_faults_are_kept_across_threads_and_children() {
    let sandbox = sandbox!();
    let recording = sandbox.record(&format!("{KEEP_WANTED} -- faults -t 2 -c 2 300 700"));
    assert_eq!(sorted_addresses(&recording.samples), wanted_addresses(0..5, 300));

    let event = sandbox.stats().only_event();
    event.assert_balanced();
    assert_eq!((event.kept, event.lost, event.throttled), (1500, 0, 0));
    assert!(event.filtered > 3500, "{event:?}");
    assert_eq!((event.kept_period, event.filtered_period), (event.kept, event.filtered));
    assert_eq!(lost_samples(&recording, 0, DROPPED_BY_FILTER), event.filtered);
    assert_eq!(lost_samples(&recording, 0, RING_FULL), 0);
    assert_eq!(sandbox.functions(), [("touch_wanted".to_owned(), 1500)]);
}

/// Records with one-page rings. While recorder is stopped, 4 × 1000 wanted faults overflow them and
/// the workload execs a new program. That program takes another 4 × 500 faults once recorder has
/// resumed.
fn record_through_a_stall(sandbox: &Sandbox) -> PerfData {
    let script = "echo; read line; faults -t 1 -c 2 1000 1000; exec faults -g -t 1 -c 2 500 500";
    let mut recorder =
        sandbox.spawn(&format!("recorder record -m 1 {KEEP_WANTED} -- sh -c '{script}'"));
    recorder.read_line();
    recorder.signal(Signal::STOP);
    recorder.wait_for_state('T');
    recorder.send_line();
    recorder.read_line();
    recorder.signal(Signal::CONT);
    recorder.wait_for_state('S');
    let resumed = host::now(ClockId::Monotonic);
    recorder.send_line();
    recorder.finish().succeeds();
    let recording = sandbox.recording();
    assert!(
        recording.samples.iter().any(|sample| sample.time > resumed),
        "none kept after the stall"
    );
    recording
}

#[test]
fn overflow_is_counted_once_and_costs_no_symbols() {
    let sandbox = sandbox!();
    let recording = record_through_a_stall(&sandbox);
    let stats = sandbox.stats();
    assert_eq!(stats.side_band_lost, 0);
    let event = stats.only_event();
    event.assert_balanced();
    assert!(event.lost > 1000, "{event:?}");
    assert_eq!(event.kept + event.lost, 4 * 1000 + 4 * 500);
    assert_eq!(event.kept, recording.samples.len() as u64);
    assert_eq!(lost_samples(&recording, 0, RING_FULL), event.lost);
    assert_eq!(lost_samples(&recording, 0, DROPPED_BY_FILTER), event.filtered);
    assert_eq!(recording.records_of(kind::LOST).count(), 0);
    assert_eq!(sandbox.functions(), [("touch_wanted".to_owned(), event.kept)]);
}

#[test]
fn perf_names_every_sample_kept_around_an_overflow() {
    let sandbox = sandbox!();
    let kept = record_through_a_stall(&sandbox).samples.len();
    for perf in sandbox.perfs() {
        // perf rightly warns of the lost samples, so its stderr is not checked.
        let script = sandbox.run(&format!("{perf} script -F ip,sym")).succeeds().stdout;
        assert_eq!(script.lines().filter(|line| line.ends_with(" touch_wanted")).count(), kept);
    }
}

#[test]
fn side_band_loss_never_counts_as_sample_loss() {
    let sandbox = sandbox!();
    let command = "sh -c 'echo; read line; faults 10 0; remap 100000; echo'";
    let mut recorder = sandbox.spawn(&format!("recorder record {KEEP_WANTED} -- {command}"));
    recorder.read_line();
    recorder.signal(Signal::STOP);
    recorder.wait_for_state('T');
    recorder.send_line();
    recorder.read_line();
    recorder.signal(Signal::CONT);
    recorder.finish().succeeds();

    let stats = sandbox.stats();
    assert!(stats.side_band_lost > 0, "{stats:?}");
    let event = stats.only_event();
    event.assert_balanced();
    assert_eq!((event.kept, event.lost), (10, 0));
    assert_eq!(lost_samples(&sandbox.recording(), 0, RING_FULL), 0);
}

#[test]
fn nothing_dropped_means_no_loss_record() {
    let sandbox = sandbox!();
    for filter in ["", "--filter 'period > 0'"] {
        let recording = sandbox.record(&format!("-e page-faults -c 1 {filter} -- faults 100 100"));
        assert!(recording.samples.len() > 200);
        assert_eq!(recording.records_of(kind::LOST_SAMPLES).count(), 0);
        assert_eq!(recording.records_of(kind::LOST).count(), 0);
        sandbox.stats().only_event().assert_balanced();
    }
}

#[test]
fn each_event_has_its_own_filter_and_ledger() {
    let sandbox = sandbox!();
    let other = "addr >= 0x300000000000 && addr < 0x400000000000";
    let events = format!("{KEEP_WANTED} -e minor-faults --filter '{other}' -e page-faults");
    let recording = sandbox.record(&format!("{events} --sample-cpu -- faults -t 1 100 300"));
    let stats = sandbox.stats();
    let [wanted, others, unfiltered] = &stats.events[..] else { panic!("{stats:?}") };
    assert_eq!((wanted.kept, others.kept, unfiltered.filtered), (200, 600, 0));
    assert_eq!((others.filter.as_deref(), unfiltered.filter.as_deref()), (Some(other), None));
    for (index, event) in stats.events.iter().enumerate() {
        event.assert_balanced();
        assert_eq!(lost_samples(&recording, index, DROPPED_BY_FILTER), event.filtered);
    }
}

#[test]
fn dropped_periods_are_summed() {
    let sandbox = sandbox!();
    sandbox.record("-e page-faults -c 7 --filter 'addr < 0x300000000000' -- faults 700 1400");
    let event = sandbox.stats().only_event();
    assert!(event.filtered >= 200, "{event:?}");
    assert_eq!((event.kept_period, event.filtered_period), (7 * event.kept, 7 * event.filtered));
}

#[test]
fn the_side_band_event_comes_last_and_owns_the_mappings() {
    let sandbox = sandbox!();
    let recording = sandbox.record("-e page-faults,cpu-clock -- faults 10 10");
    let dummies: Vec<_> = recording.events.iter().map(|event| event.is_dummy()).collect();
    assert_eq!(dummies, [false, false, true]);
    // Synthesized records have id 0.
    let live: Vec<_> = recording.records_of(kind::MMAP2).filter(|map| map.id() != 0).collect();
    assert!(live.iter().any(|map| map.string_at(64).ends_with("/faults")));
    assert!(live.iter().all(|map| recording.event_with_id(map.id()) == 2));
}
