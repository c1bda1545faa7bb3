//! `--fail-above`: decides whether the later side has a regression.

use anyhow::{Context, Result, ensure};

use super::change::Change;
use super::text::{amount, relative};
use super::{Comparison, Table, UNEQUAL_RUNTIMES};
use crate::format::ledger::sum;
use crate::text::{printable, shortened};

/// A recording that lost more than this percentage of its samples cannot be judged.
const MAX_LOST_PERCENT: u64 = 1;

/// Both are percentages.
pub struct Gate {
    pub max_growth: f64,
    /// Of the later side's whole. Lighter rows are not tested.
    pub min_share: f64,
}

/// Each entry names something that grew by more than the limit, and says by how much.
pub struct Outcome {
    pub regressions: Vec<String>,
    /// Those whose growth may be noise.
    pub within_noise: Vec<String>,
}

impl Gate {
    /// Fails if the recordings cannot tell, which must not pass for no regression.
    pub fn judge(&self, comparison: &Comparison, table: &Table) -> Result<Outcome> {
        let unit = comparison.unit().context(
            "--fail-above cannot compare events that count different things; record both sides with the same -e",
        )?;
        ensure!(
            !comparison.has_unequal_runtimes(),
            "--fail-above cannot judge: {UNEQUAL_RUNTIMES}"
        );
        for (run, recording) in comparison.runs.iter().zip(comparison.recordings()) {
            let tally = &recording.chosen.tally;
            let name = printable(recording.chosen.event.name.as_bytes());
            let side = ["before", "after"][run.side];
            ensure!(
                tally.lost
                    <= sum([tally.kept, tally.filtered_in_userspace, tally.lost]) / 100
                        * MAX_LOST_PERCENT,
                "--fail-above cannot judge: a recording of {side} lost {} samples of {name}; record it with a larger -m",
                tally.lost
            );
            ensure!(
                tally.throttled == 0,
                "--fail-above cannot judge: {name} was throttled in a recording of {side}; record it with a lower -F"
            );
        }
        let rows = table.rows.iter().map(|row| {
            let names =
                Vec::from_iter(row.cells.iter().rev().map(|cell| shortened(&cell.shown, 200)));
            (names.join(" in "), &row.change)
        });
        let describe = |(name, change): (String, &Change)| {
            format!(
                "{name}: {} ({})",
                relative(&change.period),
                amount(change.period.difference(), unit)
            )
        };
        let [regressions, within_noise] =
            self.test(&comparison.total, rows).map(|it| it.into_iter().map(describe).collect());
        Ok(Outcome { regressions, within_noise })
    }

    /// What grew by more than the limit: beyond noise, and within it.
    fn test<'a>(
        &self,
        total: &'a Change,
        rows: impl Iterator<Item = (String, &'a Change)>,
    ) -> [Vec<(String, &'a Change)>; 2] {
        let heavy = rows.filter(|(_, change)| change.share.after >= self.min_share);
        let tested = Vec::from_iter([("the total".into(), total)].into_iter().chain(heavy));
        let tests = tested.len();
        let grown =
            tested.into_iter().filter(|(_, change)| change.period.relative() > self.max_growth);
        grown.partition::<Vec<_>, _>(|(_, change)| !change.period.is_noise_among(tests)).into()
    }
}

#[cfg(test)]
mod tests {
    use super::super::change::tests::change;
    use super::*;

    /// Whether the gate fails for a pair of random runs of 20 functions, of which the first has half the
    /// time and grows by `percent`.
    fn fails(rng: &mut fastrand::Rng, percent: u32) -> bool {
        let mut run = |growth: u32| {
            let mut counts = [0; 20];
            for _ in 0..40_000 {
                counts[0] += u64::from(rng.u32(..1000) < 100 + growth);
                counts[rng.usize(1..20)] += u64::from(rng.u32(..1000) < 100);
            }
            (counts, counts.iter().sum::<u64>())
        };
        let ((before, all_before), (after, all_after)) = (run(0), run(percent));
        let of = |before, after| change([&[(before, all_before)], &[(after, all_after)]], 250_000);
        let rows =
            Vec::from_iter(before.into_iter().zip(after).map(|(before, after)| of(before, after)));
        let gate = Gate { max_growth: 10.0, min_share: 1.0 };
        !gate.test(&of(all_before, all_after), rows.iter().map(|it| (String::new(), it)))[0]
            .is_empty()
    }

    #[test]
    fn sampling_noise_in_many_functions_passes_and_a_regression_in_one_fails() {
        let mut rng = fastrand::Rng::with_seed(9);
        let failures = [0, 20].map(|percent| (0..40).filter(|_| fails(&mut rng, percent)).count());
        assert_eq!(failures, [0, 40]);
    }
}
