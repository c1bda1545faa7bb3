//! How a weight changed between two sides, each of one recording or more, and whether that is noise.

use crate::profile::histogram::Weight;

/// A difference of up to this many standard errors counts as noise. With a limit of two, one row in
/// twenty would exceed it by chance.
const STANDARD_ERRORS: f64 = 3.0;
/// The spread of few runs is itself uncertain, so it counts for more: Student's t at a one-sided 1%,
/// for one degree of freedom and up.
const FEW_RUNS: [f64; 6] = [31.821, 6.965, 4.541, 3.747, 3.365, 3.143];

/// A weight, and the variance that sampling gives its period.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub weight: Weight,
    variance: f64,
}

impl Estimate {
    /// For occurrences that are sampled at random. There is no variance if every one is.
    pub fn of_occurrences(weight: Weight) -> Self {
        let (period, samples) = (weight.period as f64, weight.samples as f64);
        Self { weight, variance: (period * (period / samples.max(1.0) - 1.0)).max(0.0) }
    }

    /// For blocks or waits, which are all kept from the size `threshold` on. Smaller ones are sampled, and
    /// each adds at most the threshold's square.
    pub fn of_sizes(weight: Weight, threshold: u64) -> Self {
        let each = (weight.period / weight.samples.max(1)).min(threshold) as f64;
        Self { weight, variance: weight.samples as f64 * each * each }
    }

    pub fn add(&mut self, other: Self) {
        self.weight += other.weight;
        self.variance += other.variance;
    }
}

/// What is known of one whole recording.
#[derive(Clone, Copy)]
pub struct Run {
    /// 0 for before, and 1 for after.
    pub side: usize,
    pub whole: Estimate,
}

impl Run {
    /// A weight as a percentage of the whole, and the variance of that. It depends on both the weight
    /// and that of all other samples.
    fn share(&self, own: Estimate) -> (f64, f64) {
        let whole = self.whole.weight.period.max(1) as f64;
        let share = own.weight.period as f64 / whole;
        let of_rest = (self.whole.variance - own.variance).max(0.0);
        let spread = (1.0 - share).powi(2) * own.variance + share.powi(2) * of_rest;
        (100.0 * own.weight.period as f64 / whole, spread * (100.0 / whole).powi(2))
    }
}

/// A figure's mean on each side.
#[derive(Clone, Copy)]
pub struct Means {
    pub before: f64,
    pub after: f64,
    /// The largest difference that is noise: that of sampling, or that between runs if it is larger.
    noise: f64,
}

impl Means {
    /// `figure` gives a run's value and its sampling variance.
    fn new(runs: &[Run], figure: impl Fn(usize) -> (f64, f64)) -> Self {
        let of_side = |side| (0..runs.len()).filter(move |&it| runs[it].side == side).map(&figure);
        let counts = [0, 1].map(|side| of_side(side).count() as f64);
        let means = [0, 1].map(|side| of_side(side).map(|it| it.0).sum::<f64>() / counts[side]);
        let over_both = |term: &dyn Fn(usize, (f64, f64)) -> f64| {
            (0..runs.len()).map(|run| term(runs[run].side, figure(run))).sum::<f64>()
        };
        let of_sampling = over_both(&|side, (_, variance)| variance / counts[side].powi(2));
        let of_runs = (runs.len() - 2).checked_sub(1).map_or(0.0, |index| {
            let pooled =
                over_both(&|side, (value, _)| (value - means[side]).powi(2)) / (index + 1) as f64;
            let errors = FEW_RUNS.get(index).unwrap_or(&STANDARD_ERRORS);
            errors * (pooled / counts[0] + pooled / counts[1]).sqrt()
        });
        Self {
            before: means[0],
            after: means[1],
            noise: of_runs.max(STANDARD_ERRORS * of_sampling.sqrt()),
        }
    }

    pub fn difference(&self) -> f64 {
        self.after - self.before
    }

    /// The difference as a percentage of what was there before, or infinite if nothing was.
    pub fn relative(&self) -> f64 {
        if self.difference() == 0.0 { 0.0 } else { 100.0 * self.difference() / self.before }
    }

    pub fn is_noise(&self) -> bool {
        self.is_noise_among(1)
    }

    /// The same for one of several tests, with a limit that is raised so that all of them together are
    /// about as seldom wrong as one.
    pub fn is_noise_among(&self, tests: usize) -> bool {
        let factor = (1.0 + 2.0 * (tests as f64).ln() / STANDARD_ERRORS.powi(2)).sqrt();
        self.difference().abs() <= factor * self.noise
    }
}

/// The change of one row's weight, or of all samples.
#[derive(Clone, Copy)]
pub struct Change {
    pub samples: Means,
    /// In the event's unit.
    pub period: Means,
    /// In percent of each recording's whole.
    pub share: Means,
}

impl Change {
    /// Each side must have a run. `weights` has one for each run.
    pub fn new(runs: &[Run], weights: &[Estimate]) -> Self {
        Self {
            samples: Means::new(runs, |run| (weights[run].weight.samples as f64, 0.0)),
            period: Means::new(runs, |run| {
                (weights[run].weight.period as f64, weights[run].variance)
            }),
            share: Means::new(runs, |run| runs[run].share(weights[run])),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// The change of a function from each side's runs, as its own and the whole number of samples.
    pub fn change(sides: [&[(u64, u64)]; 2], period: u64) -> Change {
        let weight =
            |samples| Estimate::of_occurrences(Weight { samples, period: samples * period });
        let all =
            || (0..).zip(sides).flat_map(|(side, runs)| runs.iter().map(move |&it| (side, it)));
        let run = |(side, (_, whole))| Run { side, whole: weight(whole) };
        Change::new(
            &Vec::from_iter(all().map(run)),
            &Vec::from_iter(all().map(|it| weight(it.1.0))),
        )
    }

    fn noise(before: (u64, u64), after: (u64, u64), period: u64) -> [bool; 2] {
        let change = change([&[before], &[after]], period);
        [change.share.is_noise(), change.period.is_noise()]
    }

    #[test]
    fn share_and_period_are_tested_for_noise_separately() {
        assert_eq!(noise((500, 1000), (1030, 2000), 250_000), [true, false]);
        assert_eq!(noise((500, 1000), (500, 2000), 250_000), [false, true]);
    }

    #[test]
    fn counting_every_occurrence_has_no_noise() {
        assert_eq!(noise((500, 1000), (501, 1000), 1), [false, false]);
        assert_eq!(noise((500, 1000), (501, 1000), 100), [true, true]);
    }

    #[test]
    fn random_variation_is_rarely_reported_as_a_change() {
        let mut rng = fastrand::Rng::with_seed(6);
        let mut draw = || ((0..4000).filter(|_| rng.u8(..20) == 0).count() as u64, 4000);
        let runs = (0..1000).map(|_| noise(draw(), draw(), 250_000));
        assert!(runs.filter(|noise| *noise != [true; 2]).count() <= 10);
    }

    #[test]
    fn the_spread_of_runs_counts_as_noise() {
        let period = |before: &[u64], after: &[u64]| {
            let sides =
                [before, after].map(|it| Vec::from_iter(it.iter().map(|&own| (own, 100_000))));
            change([&sides[0], &sides[1]], 250_000).period
        };
        let steady = period(&[9_900, 10_000, 10_100], &[11_900, 12_000, 12_100]);
        let unsteady = period(&[8_000, 10_000, 12_000], &[10_000, 12_000, 14_000]);
        assert_eq!(
            [steady, unsteady].map(|it| (it.relative(), it.is_noise())),
            [(20.0, false), (20.0, true)]
        );
        assert!(!period(&[9_900, 10_000, 10_100, 10_000], &[12_000]).is_noise());
    }
}
