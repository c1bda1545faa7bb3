//! Spreads the loss of samples evenly when the output cannot keep up.
//!
//! While rings are left alone, that of a busy CPU fills and that of a quiet one does not, so the
//! quiet CPU's work would look larger than it is. All of them are therefore made to lose the same
//! stretch of time: from when the first was full until they were drained.

use std::ops::Range;

use bytes::BytesMut;

use crate::format::events::Events;
use crate::format::record::{Kind, Record};

/// What one ring gave.
pub struct Haul {
    pub bytes: Range<usize>,
    /// The least room that a writer can have found in the ring.
    pub room: usize,
}

/// `hauls` lie one after the other at the end of `out`. `lose` is told the event of each sample
/// that is taken out.
pub fn even_out(out: &mut BytesMut, hauls: &[Haul], events: &Events, mut lose: impl FnMut(usize)) {
    let filled_at = |haul: &Haul| {
        let last = Record::all(&out[haul.bytes.clone()]).last()?;
        events.time_of(last).filter(|_| haul.room < 2 * last.bytes().len())
    };
    let Some(horizon) = hauls.iter().filter_map(filled_at).min() else { return };
    let (mut from, mut to) = (hauls[0].bytes.start, hauls[0].bytes.start);
    while let Some(record) = Record::first(&out[from..]) {
        let len = record.bytes().len();
        let is_late = record.kind() == Kind::SAMPLE && events.time_of(record) > Some(horizon);
        match events.of_sample(record).filter(|_| is_late) {
            Some(event) => lose(event),
            None => {
                out.copy_within(from..from + len, to);
                to += len;
            }
        }
        from += len;
    }
    out.truncate(to);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::Script;

    /// Each ring is given as its period and its room. Returns what each keeps, and the loss.
    fn share_out(rings: [(usize, u64, usize); 2]) -> (Vec<usize>, usize) {
        let (mut script, mut hauls) = (Script::default(), Vec::new());
        for (pid, (period, until, room)) in (1..).zip(rings) {
            let start = script.out.len();
            for time in (period as u64..=until).step_by(period) {
                script.at(time).sample(pid, &[0]);
            }
            hauls.push(Haul { bytes: start..script.out.len(), room });
        }
        let mut lost = 0;
        even_out(&mut script.out, &hauls, &script.header.events, |_| lost += 1);
        let kept = |pid: u64| {
            Record::all(&script.out).filter(|it| it.word(2) == Some(pid << 32 | pid)).count()
        };
        (vec![kept(1), kept(2)], lost)
    }

    #[test]
    fn a_quiet_ring_loses_the_time_that_a_full_one_lost() {
        assert_eq!(share_out([(10, 1000, 4096), (1, 100, 8)]), (vec![10, 100], 90));
    }

    #[test]
    fn nothing_is_lost_unless_a_ring_was_full() {
        assert_eq!(share_out([(10, 1000, 4096), (1, 100, 4096)]), (vec![100, 100], 0));
    }
}
