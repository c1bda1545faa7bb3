//! `label.NAME` as a filter's term.

use super::*;

const LABELS: &str = "--label 'q=shape(query)' --label k=kind --label 'c=current->change'";

/// Each filter with how many faults it keeps for certain, how many it cannot decide, and whether the
/// kernel drops the rest.
const FILTERS: [(&str, u64, u64, bool); 9] = [
    ("label.k == 2", 20, 0, true),
    ("label.k in {1, 3..9}", 40, 0, true),
    ("label.c < 0", 50, 7, true),
    ("label.q == \"SELECT ?\"", 10, 7, true),
    ("label.q == SELECT", 0, 7, true),
    ("label.q ~ \"UPDATE*\"", 20, 7, true),
    ("!(label.q ~ \"UPDATE*\")", 45, 7, true),
    ("label.k == 3 || label.q ~ \"S*\" && sym == take_faults", 40, 7, false),
    ("label.q ~ \"*SET*\"", 20, 7, false),
];

#[test]
fn the_kernel_drops_by_numbers_equal_text_and_prefixes() {
    let sandbox = sandbox!(Paired);
    for (filter, kept, undecided, is_in_kernel) in FILTERS {
        sandbox.record(&format!("{KEEP_WANTED} -g {LABELS} --filter '{filter}' -- labelled"));
        let event = sandbox.stats().only_event();
        assert_eq!((event.kept, event.undecided), (kept + undecided, undecided), "{filter}");
        assert!(!is_in_kernel || event.filtered == event.filtered_in_kernel, "{filter}: {event:?}");
        event.assert_balanced();
    }
}

#[test]
fn a_file_is_filtered_as_the_recording_would_have_been() {
    let sandbox = sandbox!(Paired);
    sandbox.record(&format!("{KEEP_WANTED} {LABELS} -- labelled"));
    for (filter, kept, ..) in FILTERS {
        let found = totals(&sandbox, "k", &format!("--filter '{filter}'"), "samples");
        assert_eq!(found.values().sum::<u64>(), kept, "{filter}");
    }
    sandbox.run("recorder filter 'label.k == 2' -o two.data").succeeds();
    assert_eq!(totals(&sandbox, "q", "-i two.data", "samples"), counts([SHAPES[1]], &[20]));
}
