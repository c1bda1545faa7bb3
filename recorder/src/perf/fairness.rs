//! Spreads the loss of samples evenly when the output cannot keep up.
//!
//! While rings are left alone, that of a busy CPU fills and that of a quiet one does not, so the
//! quiet CPU's work would look larger than it is. Each ring therefore keeps the same share of what
//! it was offered. Keeping the same stretch of time would not do: that is the moment after a drain,
//! when the recorder itself has one of the CPUs.

use std::ops::Range;

use bytes::BytesMut;

use crate::format::events::Events;
use crate::format::record::{Kind, Record};

/// What one ring gave.
pub struct Haul {
    pub bytes: Range<usize>,
    /// The samples that found it full.
    pub lost: u64,
}

/// `hauls` lie one after the other at the end of `out`. `credit` is the part of a sample that is
/// owed to the next, and `lose` is told the event of each sample that is taken out.
pub fn even_out(
    out: &mut BytesMut,
    hauls: &[Haul],
    credit: &mut f64,
    events: &Events,
    mut lose: impl FnMut(usize),
) {
    let share_kept = |haul: &Haul| {
        let records = Record::all(&out[haul.bytes.clone()]);
        let kept = records.filter(|record| record.kind() == Kind::SAMPLE).count() as f64;
        if kept == 0.0 { 1.0 } else { kept / (kept + haul.lost as f64) }
    };
    let shares: Vec<_> = hauls.iter().map(share_kept).collect();
    let least = shares.iter().copied().fold(1.0, f64::min);
    let Some(mut to) = hauls.first().map(|first| first.bytes.start) else { return };
    for (haul, share) in hauls.iter().zip(shares) {
        let mut from = haul.bytes.start;
        while let Some(record) = Record::first(&out[from..haul.bytes.end]) {
            let len = record.bytes().len();
            let thinned =
                events.of_sample(record).filter(|_| record.kind() == Kind::SAMPLE && share > least);
            match thinned {
                Some(event) if !spend(credit, least / share) => lose(event),
                _ => {
                    out.copy_within(from..from + len, to);
                    to += len;
                }
            }
            from += len;
        }
    }
    out.truncate(to);
}

/// Adds to the credit, and returns whether that has paid for a sample.
fn spend(credit: &mut f64, income: f64) -> bool {
    let total = *credit + income;
    *credit = total.fract();
    total >= 1.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::Script;

    /// Each ring is given as the samples in it and those that it lost. Returns what each keeps
    /// over all rounds, and how many were taken out.
    fn share_out<const N: usize>(rings: [(u64, u64); N], rounds: usize) -> ([usize; N], usize) {
        let (mut script, mut credit, mut taken) = (Script::default(), 0.0, 0);
        for _ in 0..rounds {
            let mut hauls = Vec::new();
            for (pid, (samples, lost)) in (0..).zip(rings) {
                let start = script.out.len();
                for _ in 0..samples {
                    script.sample(pid, &[0]);
                }
                hauls.push(Haul { bytes: start..script.out.len(), lost });
            }
            even_out(&mut script.out, &hauls, &mut credit, &script.header.events, |_| taken += 1);
        }
        let samples = || Record::all(&script.out).filter(|record| record.kind() == Kind::SAMPLE);
        let kept = |pid| samples().filter(|it| it.word(2).unwrap() as u32 == pid as u32).count();
        (std::array::from_fn(kept), taken)
    }

    #[test]
    fn each_ring_keeps_the_same_share() {
        assert_eq!(
            share_out([(80, 0), (100, 700), (100, 300), (0, 0)], 1),
            ([10, 100, 50, 0], 120)
        );
    }

    #[test]
    fn a_ring_whose_share_is_less_than_a_sample_does_not_starve() {
        assert_eq!(share_out([(1, 0), (10, 150)], 32), ([2, 320], 30));
    }

    #[test]
    fn nothing_is_taken_out_unless_a_ring_has_lost_more() {
        assert_eq!(share_out([(100, 0), (7, 0)], 1), ([100, 7], 0));
        assert_eq!(share_out([(100, 50), (100, 50)], 1), ([100, 100], 0));
    }
}
