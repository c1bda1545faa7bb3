//! Spreads the loss of samples evenly when the output cannot keep up.
//!
//! While the rings are not drained, a busy CPU's ring overflows and a quiet CPU's does not, so the
//! quiet CPU's work would look larger than it is. Each ring is therefore thinned to the same share
//! of its samples. Keeping the same time interval of each ring would be biased: that interval would
//! be the one just after a drain, when the recorder itself has one of the CPUs.

use std::ops::Range;

use bytes::BytesMut;

use crate::format::events::Events;
use crate::format::record::{Kind, Record};

/// The result of draining one ring.
pub struct DrainedRing {
    /// Where the ring's records are in the output buffer.
    pub bytes: Range<usize>,
    /// The samples that were lost because the ring was full.
    pub lost: u64,
}

/// Removes samples from `out` until each ring has kept the same share as the ring that lost most.
///
/// The records of `drained` lie one after the other at the end of `out`. `credit` carries a
/// fraction of a sample over to the next call. `lose` is called with the event of each sample that
/// is removed.
pub fn even_out(
    out: &mut BytesMut,
    drained: &[DrainedRing],
    credit: &mut f64,
    events: &Events,
    mut lose: impl FnMut(usize),
) {
    let share_kept = |ring: &DrainedRing| {
        let records = Record::all(&out[ring.bytes.clone()]);
        let kept = records.filter(|record| record.kind() == Kind::SAMPLE).count() as f64;
        if kept == 0.0 { 1.0 } else { kept / (kept + ring.lost as f64) }
    };
    let shares: Vec<_> = drained.iter().map(share_kept).collect();
    let least = shares.iter().copied().fold(1.0, f64::min);
    let Some(mut to) = drained.first().map(|first| first.bytes.start) else { return };
    for (ring, share) in drained.iter().zip(shares) {
        let mut from = ring.bytes.start;
        while let Some(record) = Record::first(&out[from..ring.bytes.end]) {
            let len = record.bytes().len();
            if let Some(event) = events.of_sample(record)
                && record.kind() == Kind::SAMPLE
                && share > least
                && !add_credit(credit, least / share)
            {
                lose(event);
            } else {
                out.copy_within(from..from + len, to);
                to += len;
            }
            from += len;
        }
    }
    out.truncate(to);
}

/// Adds `share` to the credit. If that makes a whole sample, takes it off and returns true.
fn add_credit(credit: &mut f64, share: f64) -> bool {
    let total = *credit + share;
    *credit = total.fract();
    total >= 1.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::Script;

    /// Each ring is given as the number of samples in it and the number that it lost. Returns how
    /// many each keeps over all rounds, and how many were removed in all.
    fn even_out_rounds<const N: usize>(
        rings: [(u64, u64); N],
        rounds: usize,
    ) -> ([usize; N], usize) {
        let mut script = Script::default();
        let mut credit = 0.0;
        let mut removed = 0;
        for _ in 0..rounds {
            let mut drained = Vec::new();
            for (pid, (samples, lost)) in (0..).zip(rings) {
                let start = script.out.len();
                for _ in 0..samples {
                    script.sample(pid, &[0]);
                }
                drained.push(DrainedRing { bytes: start..script.out.len(), lost });
            }
            even_out(&mut script.out, &drained, &mut credit, &script.header.events, |_| {
                removed += 1;
            });
        }
        let samples = || Record::all(&script.out).filter(|record| record.kind() == Kind::SAMPLE);
        let kept = |pid| samples().filter(|it| it.word(2).unwrap() as u32 == pid as u32).count();
        (std::array::from_fn(kept), removed)
    }

    #[test]
    fn each_ring_keeps_the_same_share() {
        assert_eq!(
            even_out_rounds([(80, 0), (100, 700), (100, 300), (0, 0)], 1),
            ([10, 100, 50, 0], 120)
        );
    }

    #[test]
    fn a_ring_whose_share_is_less_than_a_sample_does_not_starve() {
        assert_eq!(even_out_rounds([(1, 0), (10, 150)], 32), ([2, 320], 30));
    }

    #[test]
    fn nothing_is_removed_unless_a_ring_has_lost_more() {
        assert_eq!(even_out_rounds([(100, 0), (7, 0)], 1), ([100, 7], 0));
        assert_eq!(even_out_rounds([(100, 50), (100, 50)], 1), ([100, 100], 0));
    }
}
